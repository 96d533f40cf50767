package routestats_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/testkit"
)

func scrape(t *testing.T, recorder *routestats.Recorder) string {
	registry := prometheus.NewRegistry()
	recorder.Register(registry)
	var text strings.Builder
	for _, family := range testkit.Must(registry.Gather())(t) {
		testkit.Must(expfmt.MetricFamilyToText(&text, family))(t)
	}
	return text.String()
}

func TestMetricsShowTheStats(t *testing.T) {
	recorder := routestats.NewRecorder("p/s")
	now := time.Now()
	events := []*relay.Event{{AggregateID: "a", Time: now.Add(-time.Second)}, {AggregateID: "a", Time: now.Add(-time.Hour)}, {AggregateID: "a"}}
	recorder.CallStarted(events, 3)
	recorder.CallEnded(events, []relay.Result{{Outcome: relay.Accepted}, {Outcome: relay.Accepted}, {Outcome: relay.Throttled}}, now, now)
	recorder.UpdateHot(now, slices.Values(events[:0]))
	for range 2 {
		recorder.ReportSource(relay.Metric{Name: "relay_source_rows_total", Help: "Rows."}, 2)
		recorder.ReportSource(relay.Metric{Name: "relay_source_bytes", Help: "Bytes."}, 2)
	}
	recorder.Update(func(s *routestats.Stats) {
		s.State = routestats.Halted
		s.Counts.Warnings["\xff"]++ // This is no valid label, and must not fail the scrape.
	})
	text := scrape(t, recorder)
	for _, want := range []string{
		`relay_halted{route="p/s"} 1`,
		`relay_calls_total{outcome="throttled",route="p/s"} 1`,
		`relay_call_concurrency_bucket{route="p/s",le="2"} 0`,
		`relay_call_concurrency_bucket{route="p/s",le="4"} 1`,
		`relay_delivery_latency_seconds_bucket{route="p/s",le="1"} 1`,
		`relay_delivery_latency_seconds_bucket{route="p/s",le="600"} 1`,
		`relay_delivery_latency_seconds_bucket{route="p/s",le="+Inf"} 2`,
		`relay_delivery_latency_seconds_sum{route="p/s"} 3601`,
		`relay_hot_aggregate_share{by="calls",route="p/s"} 1`,
		`relay_hot_aggregate_share{by="buffer",route="p/s"} 0`,
		`relay_sink_warnings_total{kind="data_loss",route="p/s"} 0`,
		`relay_source_rows_total{route="p/s"} 4`,
		`relay_source_bytes{route="p/s"} 2`,
	} {
		if !strings.Contains(text, want+"\n") {
			t.Errorf("no line %s in\n%s", want, text)
		}
	}
}

func TestStatsAreACopy(t *testing.T) {
	recorder := routestats.NewRecorder("p/s")
	before := recorder.Stats()
	recorder.ReportSource(relay.Metric{Name: "relay_source_bytes"}, 1)
	recorder.Update(func(s *routestats.Stats) { s.Counts.Warnings["data_loss"]++ })
	if len(before.Gauges) > 0 || before.Counts.Warnings["data_loss"] > 0 {
		t.Errorf("they have changed to %+v", before)
	}
}

func TestStatsLeaveOutWhatTheStateHasOutdated(t *testing.T) {
	recorder := routestats.NewRecorder("p/s")
	recorder.Update(func(s *routestats.Stats) {
		s.State = routestats.Paused
		s.Paused = true
		s.Halt = errors.New("gap")
		s.Leader = "another"
		s.Parked = routestats.ParkedReport{Aggregates: 1, Oldest: make([]routestats.ParkedAggregate, 1)}
	})
	s := recorder.Stats()
	if s.Halt != nil || s.Leader != "" || s.Parked.Aggregates+len(s.Parked.Oldest) > 0 || s.Breaker != resilience.Open {
		t.Errorf("they are %+v", s)
	}
}

func TestCallEndedAllocatesNothing(t *testing.T) {
	recorder := routestats.NewRecorder("p/s")
	now := time.Now()
	events := []*relay.Event{{AggregateID: "a", Time: now}}
	results := []relay.Result{{Outcome: relay.Accepted}}
	allocations := testing.AllocsPerRun(100, func() { recorder.CallEnded(events, results, now, now) })
	if allocations > 0 {
		t.Errorf("it makes %v allocations", allocations)
	}
}
