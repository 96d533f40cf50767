package health

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/testkit"
)

var now = time.Date(2030, 1, 31, 12, 0, 0, 0, time.UTC)

func ago(seconds time.Duration) time.Time { return now.Add(-seconds * time.Second) }

func healthy() routestats.Stats {
	return routestats.Stats{Status: routestats.Status{Route: "p/s", State: routestats.Running}, Breaker: resilience.Closed}
}

func advise(stats routestats.Stats) []Advice {
	return AdviserForFile("relay.yaml").DescribeAll("p/s", Find(stats, now))
}

func TestEachKindHasAdviceAReferenceRowAndAnAlert(t *testing.T) {
	reference := string(testkit.Must(os.ReadFile("../../docs/reference/problems.md"))(t))
	alerts := string(testkit.Must(os.ReadFile("../../configs/prometheus/alerts.yml"))(t))
	for _, kind := range Kinds {
		if title := (Adviser{}).Describe("p/s", Problem{Kind: kind}).Title; strings.Contains(title, "reports the problem") {
			t.Errorf("%s has no advice", kind)
		}
		row := regexp.MustCompile(`(?m)^\| .` + kind + `. \| ` + SeverityOf(kind) + ` \|.*\[(Relay\w+)\]`).FindStringSubmatch(reference)
		if row == nil || !strings.Contains(alerts, "alert: "+row[1]+"\n") {
			t.Errorf("the reference has no row for %s with its severity and its alert", kind)
		}
	}
}

func TestNoAdviceSaysThatNothingIsLostWhileEventsExpire(t *testing.T) {
	for _, kind := range Kinds {
		if advice := (Adviser{}).Describe("p/s", Problem{Kind: kind, Expiring: true}).Advice; strings.Contains(advice, "Nothing is lost") {
			t.Errorf("%s: %s", kind, advice)
		}
	}
}

func TestDoctorTakesALineForOneFindingAndItsFix(t *testing.T) {
	var report relay.Report
	report.Fail("check", "%s", Line("p/s", Problem{Kind: BreakerOpen, Reason: "503 \"busy; go\naway"}))
	if found := report.Findings(); len(found) != 1 || found[0].Message != `the sink is failing: 503 "busy; go away` {
		t.Errorf("%+v", found)
	}
}

// expectInRunbook ties the advice to the runbook, whose commands the integration tests hold against the binary.
func expectInRunbook(t *testing.T, p Advice) {
	t.Helper()
	runbook := string(testkit.Must(os.ReadFile("../../docs/runbook.md"))(t))
	for _, each := range p.Commands {
		if !strings.Contains(runbook, "`"+strings.ReplaceAll(each.Run, "p/s", "ROUTE")+"`") {
			t.Errorf("the runbook does not have %q", each.Run)
		}
	}
}

func TestOnlyAHeavyPinIsAProblem(t *testing.T) {
	f := healthy()
	f.Pins = map[string]float64{"light": 1 << 30, "NAME": 11 << 30}
	found := advise(f)
	if len(found) != 1 || found[0].Commands[1].Run != "relay checkpoint drop p/s NAME" {
		t.Fatalf("%+v", found)
	}
	expectInRunbook(t, found[0])
}

func TestCommandsHavePlaceholdersForTheShorthand(t *testing.T) {
	if got := AdviserForFlags(2).OnInstance(false, 1)[0].Commands[0].Run; got != "relay --source SOURCE_URL --sink SINK_URL --sink SINK_URL doctor" {
		t.Errorf("got %q", got)
	}
}

func TestCommandsHaveAPlaceholderForAConfigThatCannotBeNamed(t *testing.T) {
	for _, path := range []string{"", "a\nb.yaml"} {
		if got := AdviserForFile(path).Program; got != "relay -c CONFIG_FILE" {
			t.Errorf("%q gave %q", path, got)
		}
	}
}

func TestEveryBadStateHasItsCommand(t *testing.T) {
	halted := func(cause error) func(*routestats.Stats) {
		return func(f *routestats.Stats) { f.State, f.Halt, f.Reason = routestats.Halted, cause, cause.Error() }
	}
	failing := func(how routestats.Failing) func(*routestats.Stats) {
		how.Events, how.Reason, how.Since = 1, "503", ago(6)
		return func(f *routestats.Stats) { f.Failing, f.Waits.Delivery = how, ago(6) }
	}
	gauges := func(values map[string]float64) func(*routestats.Stats) {
		return func(f *routestats.Stats) { f.Gauges = values }
	}
	for _, test := range []struct {
		edit func(*routestats.Stats)
		want string
	}{
		{func(*routestats.Stats) {}, ""},
		{func(f *routestats.Stats) { f.State, f.Reason = routestats.Standby, "held" }, ""},
		{halted(fmt.Errorf("slot: %w", relay.StickyGapf("it will not last"))), "critical gap: relay checkpoint reset p/s --to earliest"},
		{halted(relay.Rejected.Wrap(errors.New("gap: run `relay teardown p/s --yes`"))), "critical halted: relay parked list p/s"},
		{halted(relay.Misconfigured.Wrap(errors.New("denied"))), "critical halted: relay doctor"},
		{func(f *routestats.Stats) { f.State = routestats.Reconnecting }, "critical reconnecting: relay doctor"},
		{func(f *routestats.Stats) { f.State, f.Breaker = routestats.Paused, resilience.Open }, "warning paused: relay resume p/s"},
		{func(f *routestats.Stats) { f.State, f.Breaker = routestats.Standby, resilience.Open }, "warning paused: relay resume p/s"},
		{func(f *routestats.Stats) { f.Breaker, f.Lag = resilience.HalfOpen, 100 }, "critical breaker_open: relay doctor"},
		{func(f *routestats.Stats) { f.Reason = "503" }, "warning retrying: relay doctor"},
		{func(f *routestats.Stats) { f.Lag = 61 }, "warning lagging: relay status p/s --watch"},
		{func(f *routestats.Stats) { f.Lag, f.Deferred.Events = 61, 3 }, "warning deferred: relay parked list --deferred p/s"},
		{func(f *routestats.Stats) { f.State = routestats.Stopped }, "critical stopped: relay run"},
		{func(f *routestats.Stats) { f.State = routestats.Unknown }, "critical state_unreadable: relay doctor"},
		{func(f *routestats.Stats) { f.State, f.Waits.Start = routestats.Starting, ago(4) }, ""},
		{func(f *routestats.Stats) { f.State, f.Waits.Start = routestats.Starting, ago(5) }, "critical starting: relay doctor"},
		{func(f *routestats.Stats) { f.Leading, f.Waits.Store = true, ago(5) }, "warning state_unstored: relay doctor"},
		{func(f *routestats.Stats) { f.Waits.Read, f.IdleWait = ago(64), time.Minute }, ""},
		{func(f *routestats.Stats) { f.Waits.Read, f.IdleWait = ago(65), time.Minute }, "critical source_silent: relay doctor"},
		{func(f *routestats.Stats) { f.Waits.Delivery = ago(9) }, ""},
		{func(f *routestats.Stats) { f.Waits.Delivery = ago(10) }, "critical stalled: relay doctor"},
		{failing(routestats.Failing{Blame: routestats.BlameSink}), "critical stalled: relay doctor"},
		{failing(routestats.Failing{Blame: routestats.BlameEvents}), "warning retrying: relay doctor"},
		{failing(routestats.Failing{Blame: routestats.BlameDestinations}), "critical destination_failing: relay doctor"},
		{failing(routestats.Failing{Blame: routestats.BlameDestinations, Until: ago(-600)}), "critical destination_failing: relay resume p/s"},
		{failing(routestats.Failing{Blame: routestats.BlameSink, Throttled: true}), "critical throttled: relay resume p/s"},
		{failing(routestats.Failing{Blame: routestats.BlameSink, Until: ago(-600)}), "critical throttled: relay resume p/s"},
		{func(f *routestats.Stats) {
			f.Target, f.Waits.Delivery, f.Lag = routestats.TargetWait{Name: "dlq", Reason: "503", Since: ago(90)}, ago(90), 90
		}, "critical target_failing: relay doctor"},
		{func(f *routestats.Stats) { f.Deferred = routestats.Deferred{Events: 3, Full: true} },
			"critical deferred_full: relay parked list --deferred p/s; warning deferred: relay parked list --deferred p/s"},
		{func(f *routestats.Stats) { f.RecentRejected.Add(ago(299), "dlq", "400") }, "warning dead_letters: relay doctor"},
		{func(f *routestats.Stats) { f.RecentRejected.Add(ago(300), "dlq", "400") }, ""},
		{func(f *routestats.Stats) { f.RecentExpired.Add(now, "dlq", "expired") }, "warning expired: relay status p/s --watch"},
		{func(f *routestats.Stats) { f.RecentLate.Add(now, "", "") }, "warning late: relay status p/s --watch"},
		{func(f *routestats.Stats) {
			f.State, f.Reported = routestats.Standby, []Problem{{Kind: Retrying, Severity: Warning}, {Kind: "of_a_later_release", Severity: Critical}}
		}, "critical of_a_later_release: relay doctor; warning retrying: relay doctor"},
		{gauges(map[string]float64{"relay_wal_retained_bytes": 1 << 20, "relay_wal_headroom_bytes": 500 << 20}), ""},
		{gauges(map[string]float64{"relay_wal_retained_bytes": 11 << 30, "relay_wal_headroom_bytes": math.Inf(1)}), "warning wal_retained: relay status p/s --watch"},
		{gauges(map[string]float64{"relay_stream_time_left_seconds": 3600}), "critical stream_expiring: relay status p/s --watch"},
		{gauges(map[string]float64{"relay_stream_no_event_found": 1}), "warning no_events: relay doctor"},
		{func(f *routestats.Stats) {
			f.Parked.Events, f.Gauges = 2, map[string]float64{"relay_wal_retained_bytes": 4 << 30, "relay_wal_headroom_bytes": 1 << 20}
		}, "critical wal_headroom: relay status p/s --watch; warning parked: relay parked list p/s"},
	} {
		f := healthy()
		test.edit(&f)
		var got []string
		for _, p := range advise(f) {
			expectInRunbook(t, p)
			got = append(got, fmt.Sprintf("%s %s: %s", p.Severity, p.Kind, p.Commands[0].Run))
		}
		if strings.Join(got, "; ") != test.want {
			t.Errorf("got %q, want %q", got, test.want)
		}
	}
}

func TestAConsumingSourceIsOfferedNoResetToLatest(t *testing.T) {
	f := healthy()
	f.State, f.Halt = routestats.Halted, relay.ErrGap
	for consumes, want := range map[bool]int{false: 2, true: 1} {
		f.Consumes = consumes
		if commands := advise(f)[0].Commands; len(commands) != want {
			t.Errorf("consumes %t: %+v", consumes, commands)
		}
	}
}

func TestAShellTakesAnEventsIDAsOneWord(t *testing.T) {
	skip := func(id string) string {
		f := healthy()
		f.Parked.Events, f.Parked.Oldest = 1, []routestats.ParkedAggregate{{ID: id}}
		commands := AdviserForFile("my app.yaml").Describe("p/s", Find(f, now)[0]).Commands
		return commands[len(commands)-1].Run
	}
	for id, want := range map[string]string{"a-1": "a-1", "it's; echo $(echo no) `echo no` * ~ é": "it's; echo $(echo no) `echo no` * ~ é", "--json": "--|--json"} {
		got := testkit.Must(exec.Command("sh", "-c", `relay() { printf '%s|' "$@"; }; `+skip(id)).Output())(t)
		if string(got) != "-c|my app.yaml|parked|skip|p/s|"+want+"|" {
			t.Errorf("%q gave %q", id, got)
		}
	}
	for _, id := range []string{"", "a\nb", "a\u202eb", `a\`, "\xff"} {
		if got := skip(id); strings.Contains(got, "skip") {
			t.Errorf("%q gave %q", id, got)
		}
	}
}

func TestAdviceNamesTheCommandOrTheSetting(t *testing.T) {
	const replay = "`relay replay p/s --from earliest --aggregate ID`"
	for kind, texts := range map[string][]string{
		DeadLetters:  {replay, "including delivered ones"},
		Expired:      {replay, "including delivered ones"},
		DeferredFull: {"parked.max_deferred_bytes", "parked.max_aggregates"},
	} {
		for _, text := range texts {
			if advice := (Adviser{}).Describe("p/s", Problem{Kind: kind}).Advice; !strings.Contains(advice, text) {
				t.Errorf("no %q in %q", text, advice)
			}
		}
	}
}

func TestAConsumingSourceIsOfferedNoReplay(t *testing.T) {
	f := healthy()
	f.RecentRejected.Add(now, "dlq", "400")
	for _, f.Consumes = range []bool{false, true} {
		if line := Line("p/s", Find(f, now)[0]); strings.Contains(line, "relay replay p/s") == f.Consumes {
			t.Errorf("consumes %t: %s", f.Consumes, line)
		}
	}
}

func TestALineSaysOnceThatEventsExpired(t *testing.T) {
	line := Line("p/s", Problem{Kind: Expired, Count: 2, Subject: "dlq", Reason: "expired at 2030-01-31T12:00:00Z"})
	if strings.Count(line, "expired") != 1 || !strings.Contains(line, "2030-01-31T12:00:00Z") {
		t.Error(line)
	}
}
