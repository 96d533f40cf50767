package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/internal/health"
	"github.com/relay/relay/internal/testkit"
)

func (s routeStatus) lists(kind string) bool {
	return slices.ContainsFunc(s.Problems, func(p health.Advice) bool { return p.Kind == kind })
}

func (s routeStatus) healthy() bool { return s.Problems != nil && len(s.Problems) == 0 }

// awaitRoute waits on the first route of /api/status.
func (p *process) awaitRoute(holds func(routeStatus) bool) (shown routeStatus) {
	p.t.Helper()
	p.await(func() error {
		var report struct{ Routes []routeStatus }
		_, body, err := testbed.Get(p.port, "/api/status")
		if err == nil {
			err = json.Unmarshal([]byte(body), &report)
		}
		if err != nil {
			return err
		}
		if shown = report.Routes[0]; !holds(shown) {
			return fmt.Errorf("/api/status still has %s", body)
		}
		return nil
	})
	return shown
}

// expectLine runs a command, and looks for a pattern in its output.
func (d *deployment) expectLine(pattern string, status int, arguments ...string) {
	d.t.Helper()
	if output := d.expect(status, arguments...).Output(); !regexp.MustCompile(pattern).MatchString(output) {
		d.t.Fatalf("no %q in:\n%s", pattern, output)
	}
}

func webhookWith(receiver *hooktest.Receiver, further string) destination {
	return destination{fmt.Sprintf("type: webhook, url: %q, secret: %q%s", receiver.URL, hooktest.Secret, further), receiver.Read}
}

func answering(status int, retryAfter string) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, _ *http.Request) bool {
		if retryAfter != "" {
			w.Header().Set("Retry-After", retryAfter)
		}
		w.WriteHeader(status)
		return true
	}
}

func TestDoctorReportsWhatTheRunningRouteReports(t *testing.T) {
	t.Parallel()
	silent := func(_ http.ResponseWriter, request *http.Request) bool {
		<-request.Context().Done()
		return true
	}
	for name, test := range map[string]struct {
		fault func(http.ResponseWriter, *http.Request) bool
		want  string
	}{
		"503":     {answering(503, ""), `FAIL +(stalled|breaker_open) .*503`},
		"429":     {answering(429, ""), `FAIL +throttled +nothing is being delivered.*429`},
		"nothing": {silent, `FAIL +(stalled|breaker_open) .*(deadline|timed out|no answer|timeout)`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			receiver := hooktest.Start(t)
			d := deploy(t, webhookWith(receiver, ", timeout: 1s, backoff: {base: 50ms, max: 200ms}"))
			receiver.Fail(test.fault)
			d.insert("a1", "b1")
			d.daemon()
			d.awaitStatus("the problem is critical", func(s routeStatus) bool {
				return s.State == "running" && len(s.Problems) > 0 && s.Problems[0].Severity == health.Critical && (name != "429" || s.lists(health.Throttled))
			})
			d.expectLine(test.want, 1, "doctor")
			receiver.Fail(nil)
			d.awaitStatus("it heals", routeStatus.healthy)
			d.expect(0, "doctor")
		})
	}
}

func TestALockedOutboxIsAProblemWithAnUnknownLag(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed)
	daemon := d.daemon()
	daemon.awaitRoute(routeStatus.keepsUp)
	migration := d.Session()
	migration.Exec(`BEGIN; LOCK TABLE outbox;
		INSERT INTO outbox (aggregate_type, aggregate_id, event_type) SELECT 'flight', n, 'Booked' FROM generate_series(1, 50) n`)
	unread := func(s routeStatus) bool { return s.lists(health.SourceSilent) && s.Lag == nil }
	daemon.awaitRoute(unread)
	daemon.awaitLog("kind=source_silent")
	d.awaitStatus("the source is listed", unread)
	d.expectLine(`running +unknown[^$]*app/s1: the source is not answering`, 0, "status")

	migration.Exec("COMMIT")
	daemon.awaitMetric("relay_events_delivered_total", equals(50))
	d.awaitStatus("it heals", func(s routeStatus) bool { return s.healthy() && s.keepsUp() })
}

func TestLagIsTrueWhateverTheRowsDatesSay(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		source  func(string) string
		further string
	}{"poll": {polling, ""}, "delete": {polling, ", progress: delete"}, "wal": {streaming, ""}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			queue, sink := fakeQueue(t, "events")
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.configure(test.source(d.URL)+test.further, sink)
			d.expect(0, "init")
			d.Exec("ALTER TABLE outbox ALTER created_at DROP NOT NULL")
			write := func(date string) {
				d.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, created_at) VALUES ('flight', 'a', 'Booked', " + date + ")")
			}
			write("now() + interval '1 day'")
			d.awaitStatus("the lag is not zero with no leader", func(s routeStatus) bool { return s.Lag == nil || name == "wal" && *s.Lag > 0 })
			daemon := d.daemon()
			// Each wrong date is hours off.
			waited := func(s routeStatus) bool { return s.Lag != nil && *s.Lag > 1 && *s.Lag < 600 }
			for _, date := range []string{"now() - interval '5 hours'", "now() + interval '5 hours'", "NULL"} {
				d.awaitStatus("it keeps up", func(s routeStatus) bool { return s.keepsUp() && s.healthy() })
				queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Unavailable})
				write(date)
				daemon.awaitRoute(waited)
				d.awaitStatus("the lag of "+date+" is the time since the commit", waited)
				queue.Behave(fakesqs.Behaviour{})
				d.expect(0, "resume", "app/s1") // This closes the breaker at once.
			}
		})
	}
}

func TestAStandbyAndStatusListTheLeadersProblems(t *testing.T) {
	t.Parallel()
	sink, target := hooktest.Start(t), hooktest.Start(t)
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.pipelineKeys = fmt.Sprintf("targets: {rejects: {%s}}", webhookWith(target, ", backoff: {base: 50ms, max: 200ms}").yaml)
	d.configure(polling(d.URL), webhookWith(sink, ", on_reject: dead_letter, dead_letter: rejects"))
	d.expect(0, "init")
	leader := d.daemon()
	leader.awaitReadiness(200, "running")
	standby := d.daemon()
	tab := standby.page()
	tab.Await("#overview", "This instance is a standby", "The leader reports no problem")

	sink.Fail(answering(503, "600"))
	d.insert("a1")
	tab.Await("#route", "Nothing is being delivered until", "Retry-After")
	tab.Await("#overview", "1 of 1 route needs attention")
	d.expectLine("nothing is being delivered until 20.*503.*to end the wait, run `relay resume app/s1`", 0, "status")
	sink.Fail(nil)
	d.paste(tab, "relay resume")
	leader.awaitMetric("relay_events_delivered_total", equals(1))
	tab.Await("#overview", "The leader reports no problem")

	sink.Fail(answering(422, ""))
	target.Fail(answering(502, ""))
	d.insert("a2", "b1", "c1")
	tab.Await("#route", "The dead-letter target rejects is failing", "502")
	d.expectLine(`FAIL +target_failing .*502`, 1, "doctor")

	target.Fail(nil)
	tab.Await("#route", "3 rejected events went to the dead-letter target rejects", "422")
	tab.Await("#map", "dead letters")
	onPage := standby.awaitRoute(func(s routeStatus) bool { return len(s.Problems) == 1 })
	d.awaitStatus("it has the page's list", func(s routeStatus) bool {
		return string(testkit.Must(json.Marshal(s.Problems))(t)) == string(testkit.Must(json.Marshal(onPage.Problems))(t))
	})
	standby.awaitMetric("relay_problem", equals(1), `kind="dead_letters"`, `severity="warning"`)
}

func TestADynamoStreamThatThrottlesEveryReadIsAProblem(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	stream := d.onFake(1, printed)
	daemon := d.daemon()
	daemon.awaitRoute(routeStatus.keepsUp)
	stream.Intercept(func(operation, _ string) string {
		if operation == "GetRecords" {
			return "LimitExceededException"
		}
		return ""
	})
	stream.Book("a")
	daemon.awaitRoute(func(s routeStatus) bool { return s.lists(health.SourceSilent) && s.Lag == nil })
	stream.Intercept(func(string, string) string { return "" })
	daemon.awaitRoute(func(s routeStatus) bool { return s.healthy() && s.keepsUp() })
}

func TestUpgradeReadsTheLeadersReportBothWays(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := deploy(t, sink)
	old := d.firstRelease()
	oldLeader := old.daemon()
	oldLeader.awaitReadiness(200, "running")
	queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Unavailable})
	d.insert("a1")
	failing := func(s routeStatus) bool {
		return s.lists(health.BreakerOpen) && strings.Contains(s.Problems[0].Reason, "503")
	}
	standby := d.daemon()
	standby.awaitRoute(failing)
	d.awaitStatus("it reads the first release's report", failing)

	oldLeader.stopCleanly()
	standby.awaitMetric("relay_leader", equals(1))
	old.awaitStatus("the first release reads the new report", func(s routeStatus) bool {
		return strings.Contains(s.Leader, fmt.Sprintf(":%d:", standby.PID())) && s.State != "starting" && strings.Contains(s.Reason, "503")
	})
}
