package statuspage

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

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

func TestUnknownLagIsNullAndDeferredIsANumber(t *testing.T) {
	s := newStage(1)
	s.change(0, func(f *routestats.Stats) { f.Lag, f.Deferred = math.NaN(), routestats.Deferred{Events: 7, Bytes: 900} })
	body := s.request(http.MethodGet, "/api/status").Body.String()
	for _, want := range []string{`"lag_seconds":null`, `"deferred":7,"deferred_bytes":900`, `"title":"7 events deferred"`} {
		if !strings.Contains(body, want) {
			t.Errorf("no %s in %s", want, body)
		}
	}
}
