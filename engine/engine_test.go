package engine_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/relay/relay"
	"github.com/relay/relay/engine"
	"github.com/relay/relay/internal/testkit"
)

const route = "p/s"

// newEngine has the one pipeline "p". A sink without a name is "s".
func newEngine(t *testing.T, source relay.Source, sink engine.Sink, targets ...engine.Target) *engine.Engine {
	t.Helper()
	sink.Name = cmp.Or(sink.Name, "s")
	sink.Backoff = engine.Backoff{Base: time.Millisecond, Max: 5 * time.Millisecond}
	return testkit.Must(engine.New(engine.Config{
		Log:       slog.New(slog.NewTextHandler(t.Output(), nil)),
		Pipelines: []engine.Pipeline{{Name: "p", Source: source, Sinks: []engine.Sink{sink}, Targets: targets}},
	}))(t)
}

// sourceOf has one aggregate, with an event of each type.
func sourceOf(types ...string) *historySource {
	source := &historySource{}
	add(source, types...)
	return source
}

func add(source *historySource, types ...string) {
	for _, each := range types {
		source.Append(relay.Event{AggregateType: "flight", AggregateID: "RL101", Type: each, Payload: []byte(each)})
	}
}

func run(t *testing.T, e *engine.Engine) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- e.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		testkit.Check(t, <-done)
	})
	t.Cleanup(stop)
	testkit.Eventually(t, "the route to start", func() bool { return !strings.Contains(get(e, "/readyz").Body.String(), "starting") })
	return stop
}

func get(e *engine.Engine, path string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	e.Handler().ServeHTTP(reply, httptest.NewRequestWithContext(context.Background(), http.MethodGet, path, nil))
	return reply
}

func drain(t *testing.T, e *engine.Engine, sink *recorder, want string) {
	t.Helper()
	testkit.Check(t, e.Drain(t.Context()))
	if got := sink.types(); got != want {
		t.Fatalf("the sink has %s, want %s", got, want)
	}
}

func rejecting(eventType string) func(*relay.Event) error {
	return func(event *relay.Event) error {
		if event.Type == eventType {
			return relay.Rejected.Wrap(errors.New("not wanted"))
		}
		return nil
	}
}

func TestAFunctionGetsEachAggregateInOrderThroughErrorsAndPanics(t *testing.T) {
	t.Parallel()
	const aggregates, each = 8, 50
	source := &historySource{}
	for i := range aggregates * each {
		source.Append(relay.Event{AggregateID: strconv.Itoa(i % aggregates), Type: strconv.Itoa(i / aggregates)})
	}
	var calls atomic.Int64
	sink := &recorder{fail: func(*relay.Event) error {
		switch calls.Add(1) % 10 {
		case 3:
			return errors.New("try again")
		case 7:
			panic("a bug")
		}
		return nil
	}}
	testkit.Check(t, newEngine(t, source, engine.Sink{Sink: engine.SinkFunc(sink.handle)}).Drain(t.Context()))
	next := map[string]int{}
	for _, event := range sink.accepted() {
		if event.Type != strconv.Itoa(next[event.AggregateID]) {
			t.Fatalf("aggregate %s got event %s in place %d", event.AggregateID, event.Type, next[event.AggregateID])
		}
		next[event.AggregateID]++
	}
	if got := len(sink.accepted()); got != aggregates*each {
		t.Errorf("%d events", got)
	}
}

func TestRunServesItsStateAndACleanStopRepeatsNothing(t *testing.T) {
	t.Parallel()
	source, sink := sourceOf("a"), &recorder{}
	e := newEngine(t, source, engine.Sink{Sink: sink})
	if code := get(e, "/readyz").Code; code != http.StatusServiceUnavailable {
		t.Errorf("before Run, /readyz gives %d", code)
	}
	stop := run(t, e)
	add(source, "b")
	testkit.Eventually(t, "the metric", func() bool {
		return strings.Contains(get(e, "/metrics").Body.String(), `relay_events_delivered_total{route="p/s"} 2`)
	})
	for _, path := range []string{"/", "/api/status", "/healthz", "/readyz"} {
		if code := get(e, path).Code; code != http.StatusOK {
			t.Errorf("%s gives %d", path, code)
		}
	}
	testkit.Must(prometheus.Gatherers{prometheus.DefaultGatherer, e.Metrics()}.Gather())(t)
	if err := e.Drain(t.Context()); !errors.Is(err, engine.ErrRunning) {
		t.Errorf("a Drain beside Run returned %v", err)
	}
	standby := &recorder{}
	drain(t, newEngine(t, source, engine.Sink{Sink: standby}), standby, "[]")
	if status := testkit.Must(e.Status(t.Context()))(t)[0]; status.Route != route || status.State != "running" || status.Leader == "" {
		t.Errorf("%+v", status)
	}
	stop()
	if code := get(e, "/readyz").Code; code != http.StatusServiceUnavailable {
		t.Errorf("after Run, /readyz gives %d", code)
	}
	add(source, "c")
	drain(t, e, sink, "[a b c]")
}

func TestNewReportsEveryMistake(t *testing.T) {
	sink := &recorder{}
	for _, c := range []struct {
		config engine.Config
		want   []string
	}{
		{engine.Config{}, []string{"pipelines: required"}},
		{
			engine.Config{Pipelines: []engine.Pipeline{{Name: "p"}, {Name: "p", Source: sourceOf(), Sinks: []engine.Sink{{Name: "a/b"}}}}},
			[]string{"p.source: required", "p.sinks: required", `"p" is used twice`, `"a/b" is not a usable name`, "a/b.sink: required"},
		},
		{
			engine.Config{Lease: time.Millisecond, InFlight: 1, Pipelines: []engine.Pipeline{{
				Name: "p", Source: &historySource{consumedBy: "progress: delete"}, Start: relay.Latest,
				Sinks: []engine.Sink{
					{Name: "a", Sink: sink, Timeout: -1, OnReject: engine.SendToDeadLetter},
					{Name: "b", Sink: sink, Filter: engine.Filter{Headers: map[string][]string{"h": nil}}},
				},
			}}},
			[]string{
				"lease: too short", "p.sinks.b: a source with `progress: delete` serves one sink", "p.source.start: with `progress: delete`",
				"a.timeout: negative", "a.dead_letter: must name", "b.filter.header.h: has no values",
				"limits.in_flight: 1 is less than the 2 calls",
			},
		},
	} {
		_, err := engine.New(c.config)
		if _, ok := errors.AsType[*relay.ConfigError](err); !ok || strings.Count(err.Error(), "\n")+1 != len(c.want) {
			t.Fatalf("got\n%v\nwant %q", err, c.want)
		}
		for _, want := range c.want {
			if !strings.Contains(err.Error(), want) {
				t.Errorf("%q is missing from\n%v", want, err)
			}
		}
	}
}

func TestInitAndDoctor(t *testing.T) {
	t.Parallel()
	e := newEngine(t, sourceOf(), engine.Sink{Sink: &recorder{}})
	if created := testkit.Must(e.Init(t.Context()))(t); fmt.Sprint(created, e.Routes()) != "[table outbox] [p/s]" {
		t.Error(created, e.Routes())
	}
	if sql := e.InitSQL(t.Context()); !strings.Contains(sql, "CREATE TABLE") {
		t.Error(sql)
	}
	findings := testkit.Must(e.Doctor(t.Context()))(t)
	failed := func(f engine.Finding) bool { return f.Level == relay.LevelFailure }
	sinkPassed := func(f engine.Finding) bool { return f.Kind == "sink" && f.Name == route && f.Level == relay.LevelOK }
	if slices.ContainsFunc(findings, failed) || !slices.ContainsFunc(findings, sinkPassed) {
		t.Errorf("%+v", findings)
	}
}

func TestPauseAndResume(t *testing.T) {
	t.Parallel()
	source, sink := sourceOf(), &recorder{}
	e := newEngine(t, source, engine.Sink{Sink: sink})
	stop := run(t, e)
	testkit.Check(t, e.Pause(t.Context(), route))
	source.Append(relay.Event{Type: "a", Time: time.Now().Add(-time.Minute)})
	stop()
	if err := e.Drain(t.Context()); err == nil || len(sink.accepted()) > 0 {
		t.Errorf("a paused route sent %s, and Drain returned %v", sink.types(), err)
	}
	if status := testkit.Must(e.Status(t.Context(), route))(t)[0]; status.State != "paused" || status.Lag < time.Minute {
		t.Errorf("%+v", status)
	}
	testkit.Check(t, e.Resume(t.Context(), route))
	drain(t, e, sink, "[a]")
	if err := e.Pause(t.Context(), "p/other"); err == nil {
		t.Error("an unknown route was paused")
	}
}

func TestParkedEventsCanBeShownAndRetried(t *testing.T) {
	t.Parallel()
	sink := &recorder{fail: rejecting("b")}
	e := newEngine(t, sourceOf("a", "b", "c"), engine.Sink{Sink: sink})
	drain(t, e, sink, "[a]")
	parked := testkit.Must(e.ListParked(t.Context()))(t)
	if len(parked) != 2 || parked[0].Reason != "not wanted" || parked[1].Reason != "" || parked[1].EventType != "c" {
		t.Fatalf("%+v", parked)
	}
	if event := testkit.Must(e.ShowParked(t.Context(), route, parked[0].ID))(t); string(event.Payload) != "b" {
		t.Errorf("%+v", event)
	}
	sink.fail = nil
	if fates := testkit.Must(e.Explain(t.Context(), parked[0].ID))(t); len(fates) != 1 || fates[0].Fate != "parked" || fates[0].Reason != parked[0].Reason {
		t.Fatalf("explained as %+v", fates)
	}
	testkit.Check(t, e.RetryParked(t.Context(), route))
	drain(t, e, sink, "[a b c]")
}

func TestFilterAndDeadLetters(t *testing.T) {
	t.Parallel()
	sink, dead := &recorder{fail: rejecting("b")}, &recorder{}
	e := newEngine(t, sourceOf("a", "b", "c", "d"), engine.Sink{
		Sink: sink, Filter: engine.Filter{EventTypes: []string{"a", "b", "d"}}, OnReject: engine.SendToDeadLetter, DeadLetter: "dead",
	}, engine.Target{Name: "dead", Sink: dead})
	drain(t, e, sink, "[a d]")
	if dead.types() != "[b]" {
		t.Error(dead.types())
	}
}

func TestSavepointsReplaysAndResets(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	source, sink := sourceOf("a"), &recorder{}
	e := newEngine(t, source, engine.Sink{Sink: sink})
	drain(t, e, sink, "[a]")
	saved := testkit.Must(e.SaveCheckpoint(ctx, route, "before", time.Hour))(t)
	add(source, "b", "c")
	drain(t, e, sink, "[a b c]")
	if page := get(e, "/api/status").Body.String(); !strings.Contains(page, `"pin_retained_bytes":{"before":7}`) {
		t.Error(page)
	}
	if list := testkit.Must(e.ListCheckpoints(ctx))(t)[0]; len(list.Saved) != 1 || list.Saved[0].Position != saved.Position {
		t.Errorf("%+v", list)
	}

	request := engine.ReplayRequest{Route: route, From: "before", EventTypes: []string{"a", "c"}}
	count := testkit.Must(e.CountReplay(ctx, request))(t)
	if result := testkit.Must(e.Replay(ctx, request))(t); count != 1 || result.Events != 1 || sink.types() != "[a b c c*]" {
		t.Fatalf("counted %d, sent %+v: %s", count, result, sink.types())
	}

	plan := testkit.Must(e.PlanReset(ctx, route, saved.Position))(t)
	if plan.Repeats != 2 || plan.Skips != 0 || !plan.Exact {
		t.Errorf("%+v", plan)
	}
	testkit.Check(t, plan.Apply(ctx))
	drain(t, e, sink, "[a b c c* b c]")

	testkit.Check(t, e.DropCheckpoint(ctx, route, "before"))
	if list := testkit.Must(e.ListCheckpoints(ctx, route))(t)[0]; len(list.Saved) != 0 {
		t.Errorf("%+v", list)
	}
}

func TestVerifyFindsAMissingEvent(t *testing.T) {
	t.Parallel()
	sink := &recorder{}
	e := newEngine(t, sourceOf("a", "b", "c"), engine.Sink{Sink: sink})
	drain(t, e, sink, "[a b c]")
	if audit := testkit.Must(e.Verify(t.Context(), route, ""))(t); !audit.Passed || audit.Expected != 3 {
		t.Errorf("%+v", audit)
	}
	sink.events = slices.Delete(sink.events, 1, 2)
	if audit := testkit.Must(e.Verify(t.Context(), route, relay.Earliest))(t); audit.Passed || fmt.Sprint(audit.Missing) != "{1 [event-2]}" {
		t.Errorf("%+v", audit)
	}
}

func TestANewNameIsANewRouteUnlessItIsRenamed(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	source, sink, other := sourceOf("a"), &recorder{}, &recorder{}
	drain(t, newEngine(t, source, engine.Sink{Sink: sink}), sink, "[a]")
	drain(t, newEngine(t, source, engine.Sink{Name: "other", Sink: other}), other, "[a]")

	renamed := newEngine(t, source, engine.Sink{Name: "renamed", Sink: sink})
	testkit.Check(t, testkit.Must(renamed.PlanRename(ctx, route, "p/renamed"))(t).Apply(ctx))
	add(source, "b")
	drain(t, renamed, sink, "[a b]")

	teardown := testkit.Must(renamed.PlanTeardown(ctx, "p/renamed"))(t)
	if !teardown.Drops.Checkpoint {
		t.Errorf("%+v", teardown.Drops)
	}
	testkit.Check(t, teardown.Apply(ctx))
	drain(t, renamed, sink, "[a b a b]")
	if _, err := renamed.PlanTeardown(ctx, "p/unknown"); err == nil {
		t.Error("an unknown route has a teardown")
	}
}
