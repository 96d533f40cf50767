package statuspage

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/spec"
	"github.com/relay/relay/internal/testkit"
)

// stage serves the page for routes whose figures and samples the test makes.
type stage struct {
	*Page
	mux *http.ServeMux
	now time.Time

	mutex sync.Mutex
	seen  Observation
}

func healthy(name string) routestats.Stats {
	return routestats.Stats{
		Status: routestats.Status{Route: name, State: routestats.Running}, Breaker: resilience.Closed,
		Bulkhead: routestats.Bulkhead{InFlight: 3, InFlightLimit: 16, InFlightCeiling: 16, BufferBytes: 1 << 20, BufferLimitBytes: 32 << 20},
		Parked:   routestats.ParkedReport{MaxEvents: 100_000, Oldest: []routestats.ParkedAggregate{}},
		Latency:  latencies(0, 0),
	}
}

// latencies counts events that took up to 100 ms, and up to a second.
func latencies(quick, slow uint64) []routestats.Bucket {
	return []routestats.Bucket{{Within: 0.1, Count: quick}, {Within: 1, Count: quick + slow}, {Within: 1, Count: quick + slow}}
}

// newStage has the routes p0/s0, p0/s1 and so on.
func newStage(sinks int) *stage {
	s := &stage{mux: http.NewServeMux(), now: time.Now(), seen: Observation{Instance: "host:1:abc", Version: "v1", ConfigPath: "relay.yaml", Pool: resilience.Usage{Size: 256}}}
	pipeline := spec.Pipeline{Name: "p0", From: spec.Label{Type: "postgres-wal", Name: "outbox"}}
	for sink := range sinks {
		pipeline.To = append(pipeline.To, spec.Label{Type: "kafka", Name: "events"})
		s.seen.Routes = append(s.seen.Routes, healthy(fmt.Sprintf("p0/s%d", sink)))
	}
	s.seen.Pipelines = append(s.seen.Pipelines, pipeline)
	s.Page = New(s.mux, func() Observation {
		s.mutex.Lock()
		defer s.mutex.Unlock()
		seen := s.seen
		seen.Routes = slices.Clone(seen.Routes)
		return seen
	})
	return s
}

func (s *stage) change(index int, edit func(*routestats.Stats)) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	edit(&s.seen.Routes[index])
}

// deliver takes samples, before each of which every route has delivered so many events.
func (s *stage) deliver(samples int, events uint64) {
	for range samples {
		for i := range s.seen.Routes {
			s.change(i, func(f *routestats.Stats) {
				f.Delivered += float64(events)
				f.Latency = latencies(uint64(f.Delivered), 0)
			})
		}
		s.now = s.now.Add(SampleEvery)
		s.Sample(s.now)
	}
}

func (s *stage) request(method, target string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	s.mux.ServeHTTP(reply, httptest.NewRequest(method, target, nil))
	return reply
}

func expectJSON[Value any](t *testing.T, value Value, want string) {
	t.Helper()
	if got := string(testkit.Must(json.Marshal(value))(t)); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestOnlyReadsAreServedAndAllUnderThePolicy(t *testing.T) {
	s := newStage(1)
	s.change(0, func(f *routestats.Stats) { f.Gauges = map[string]float64{"relay_wal_headroom_bytes": math.Inf(1)} })
	for target, want := range map[string]string{"/": "text/html", "/assets/app.js": "text/javascript", "/assets/icon.svg": "image/svg", "/api/status?since=99": "application/json"} {
		reply := s.request(http.MethodGet, target)
		if header := reply.Header(); reply.Body.Len() == 0 || !strings.HasPrefix(header.Get("Content-Type"), want) || !strings.HasPrefix(header.Get("Content-Security-Policy"), "default-src 'none'") {
			t.Errorf("%s: %d bytes, %v", target, reply.Body.Len(), header)
		}
		if code := s.request(http.MethodPost, target).Code; code != http.StatusMethodNotAllowed {
			t.Errorf("POST %s: %d", target, code)
		}
	}
	for target, want := range map[string]int{"/nothing": 404, "/assets/": 404, "/assets/..%2fserver.go": 404, "/api/status?since=-1": 400, "/api/status?since=": 400} {
		if code := s.request(http.MethodGet, target).Code; code != want {
			t.Errorf("%s: %d, want %d", target, code, want)
		}
	}
}

func TestParkedIsANumberBesideItsDetails(t *testing.T) {
	s := newStage(1)
	s.change(0, func(f *routestats.Stats) { f.Parked.Events, f.Parked.Aggregates = 9, 3 })
	if body := s.request(http.MethodGet, "/api/status").Body.String(); !strings.Contains(body, `"parked":9,"parking":{"events":9,"max_events":100000,"aggregates":3,`) {
		t.Error(body)
	}
}

// stalled is a client that does not read.
type stalled struct {
	*httptest.ResponseRecorder
	body io.Writer
}

func (s stalled) Write(content []byte) (int, error) { return s.body.Write(content) }

func TestReportsInMemoryAreBounded(t *testing.T) {
	s := newStage(1)
	unread, body := io.Pipe()
	var clients sync.WaitGroup
	for range maxReports {
		clients.Go(func() {
			s.mux.ServeHTTP(stalled{httptest.NewRecorder(), body}, httptest.NewRequest(http.MethodGet, "/api/status", nil))
		})
	}
	testkit.Eventually(t, "all are being served", func() bool { return len(s.reporting) == maxReports })
	busy := s.request(http.MethodGet, "/api/status").Code
	unread.Close()
	clients.Wait()
	if after := s.request(http.MethodGet, "/api/status").Code; busy != http.StatusServiceUnavailable || after != http.StatusOK {
		t.Errorf("%d while busy, and %d after", busy, after)
	}
}

func TestHistoryMeasuresEachInterval(t *testing.T) {
	s := newStage(1)
	s.deliver(2, 100)
	s.change(0, func(f *routestats.Stats) { f.Lag = 7 })
	s.deliver(1, 0)
	s.change(0, func(f *routestats.Stats) { *f = healthy(f.Route) }) // A reload has replaced it.
	s.deliver(2, 10)
	s.change(0, func(f *routestats.Stats) { f.State = routestats.Reconnecting })
	s.deliver(1, 0)
	s.change(0, func(f *routestats.Stats) { f.State = routestats.Standby })
	s.deliver(1, 0)
	got := s.history.since(0).ByRoute["p0/s0"]
	expectJSON(t, got.Rate, "[null,50,0,null,5,0,null]")
	expectJSON(t, got.Lag, "[null,0,7,0,0,null,null]")
	expectJSON(t, got.Median, "[null,0.05,null,null,0.05,null,null]")
	// The thousand before do not count, and the 99th of these lies nine tenths into the second bucket.
	expectJSON(t, quantile(0.99, latencies(1000, 0), latencies(1090, 10)), "0.91")
}

func TestHistoryIsBounded(t *testing.T) {
	s := newStage(2)
	s.deliver(SamplesKept+50, 2)
	s.deliver(1, 8)
	all := s.history.since(0)
	if len(all.Times) != SamplesKept || !slices.IsSorted(all.Times) || all.Times[SamplesKept-1] != s.now.UnixMilli() {
		t.Errorf("times %v", all.Times)
	}
	expectJSON(t, s.history.since(all.Next - 2).ByRoute["p0/s1"].Rate, "[1,4]")
	expectJSON(t, s.history.since(all.Next+5).Times, "[]")
	s.history.record(s.now.Add(SampleEvery), s.observe().Routes[:1])
	if kept := len(s.history.since(0).ByRoute); kept != 1 {
		t.Errorf("%d routes are kept after one of two has gone", kept)
	}
}

// expectInRunbook ties the page to the runbook, whose commands the integration tests hold against the binary.
func expectInRunbook(t *testing.T, p problem) {
	t.Helper()
	runbook := string(testkit.Must(os.ReadFile("../../docs/runbook.md"))(t))
	for _, each := range p.Commands {
		if !strings.Contains(runbook, "`"+strings.ReplaceAll(each.Run, "p/s", "ROUTE")+"`") {
			t.Errorf("the runbook does not have %q", each.Run)
		}
	}
}

func TestOnlyAHeavyPinIsAProblem(t *testing.T) {
	found := newAdviser("relay.yaml").onPins("p/s", map[string]float64{"light": 1 << 30, "NAME": 11 << 30})
	if len(found) != 1 || found[0].Commands[1].Run != "relay checkpoint drop p/s NAME" {
		t.Fatalf("%+v", found)
	}
	expectInRunbook(t, found[0])
}

func TestCommandsHavePlaceholdersForTheShorthand(t *testing.T) {
	seen := Observation{Shorthand: true, Routes: make([]routestats.Stats, 2), OrphanedSlots: 1}
	if got := adviserFor(seen).onInstance(seen)[0].Commands[0].Run; got != "relay --source SOURCE_URL --sink SINK_URL --sink SINK_URL doctor" {
		t.Errorf("got %q", got)
	}
}

func TestCommandsHaveAPlaceholderForAConfigThatCannotBeNamed(t *testing.T) {
	for _, path := range []string{"", "a\nb.yaml"} {
		if got := adviserFor(Observation{ConfigPath: path}).program; got != "relay -c CONFIG_FILE" {
			t.Errorf("%q gave %q", path, got)
		}
	}
}

func TestEveryBadStateHasItsCommand(t *testing.T) {
	halted := func(cause error) func(*routestats.Stats) {
		return func(f *routestats.Stats) { f.State, f.Halt, f.Reason = routestats.Halted, cause, cause.Error() }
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
		{gauges(map[string]float64{"relay_wal_retained_bytes": 1 << 20, "relay_wal_headroom_bytes": 500 << 20}), ""},
		{gauges(map[string]float64{"relay_wal_retained_bytes": 11 << 30, "relay_wal_headroom_bytes": math.Inf(1)}), "warning wal_retained: relay status p/s --watch"},
		{gauges(map[string]float64{"relay_stream_time_left_seconds": 3600}), "critical stream_expiring: relay status p/s --watch"},
		{gauges(map[string]float64{"relay_stream_no_event_found": 1}), "warning no_events: relay doctor"},
		{func(f *routestats.Stats) {
			f.Parked.Events, f.Gauges = 2, map[string]float64{"relay_wal_retained_bytes": 4 << 30, "relay_wal_headroom_bytes": 1 << 20}
		}, "critical wal_headroom: relay status p/s --watch; warning parked: relay parked list p/s"},
	} {
		f := healthy("p/s")
		test.edit(&f)
		var got []string
		for _, p := range newAdviser("relay.yaml").onRoute(f) {
			expectInRunbook(t, p)
			got = append(got, fmt.Sprintf("%s %s: %s", p.Severity, p.Kind, p.Commands[0].Run))
		}
		if strings.Join(got, "; ") != test.want {
			t.Errorf("got %q, want %q", got, test.want)
		}
	}
}

func TestAConsumingSourceIsOfferedNoResetToLatest(t *testing.T) {
	f := healthy("p/s")
	f.State, f.Halt = routestats.Halted, relay.ErrGap
	for consumes, want := range map[bool]int{false: 2, true: 1} {
		f.Consumes = consumes
		if commands := newAdviser("relay.yaml").onRoute(f)[0].Commands; len(commands) != want {
			t.Errorf("consumes %t: %+v", consumes, commands)
		}
	}
}

func TestAShellTakesAnEventsIDAsOneWord(t *testing.T) {
	skip := func(id string) string {
		f := healthy("p/s")
		f.Parked.Events, f.Parked.Oldest = 1, []routestats.ParkedAggregate{{ID: id}}
		commands := newAdviser("my app.yaml").onParked(f).Commands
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
