package integration

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"github.com/relay/relay/internal/testkit"
)

const traceID, writerSpan = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"

func TestTraceGoesFromWriterToCollectorAndConsumer(t *testing.T) {
	var mutex sync.Mutex
	var spans []string
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		var data tracepb.TracesData
		if body, err := io.ReadAll(request.Body); err != nil || proto.Unmarshal(body, &data) != nil {
			t.Error("not OTLP")
			return
		}
		mutex.Lock()
		defer mutex.Unlock()
		for _, span := range data.GetResourceSpans()[0].GetScopeSpans()[0].GetSpans() {
			spans = append(spans, fmt.Sprintf("%x %x %s", span.GetTraceId(), span.GetParentSpanId(), span.GetName()))
		}
	}))
	defer collector.Close()
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.URL)
	sink := emulatedQueue(t)
	d := deploy(t, sink)
	d.Exec(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type, headers)
		SELECT 'flight', 'a', 'Booked', jsonb_build_object('a', 1, 'b', 2, 'c', 3, 'd', 4, 'traceparent', '00-` + traceID + `-` + writerSpan + `-' || flags)
		FROM unnest(ARRAY['01', '00']) flags`)
	d.drain()
	if got := testkit.Must(sink.read())(t); len(got) != 2 || got[0].Headers["traceparent"] != "00-"+traceID+"-"+writerSpan+"-01" {
		t.Errorf("the consumer got %q", got)
	}
	mutex.Lock()
	defer mutex.Unlock()
	if len(spans) != 1 || spans[0] != traceID+" "+writerSpan+" send app/s1" {
		t.Errorf("the collector got %q", spans)
	}
}

func TestNeitherADeadCollectorNorABadVariableStopsDelivery(t *testing.T) {
	over := make(chan struct{})
	collector := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-over }))
	defer collector.Close()
	defer close(over)
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.URL)
	// Anything that waited for an export would outlast the test's patience.
	t.Setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")
	t.Setenv("OTEL_BSP_EXPORT_TIMEOUT", "3600000")
	d := deploy(t, printed)
	d.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type) SELECT 'flight', n::text, 'Booked' FROM generate_series(1, 10000) n")
	daemon := d.daemon()
	daemon.awaitMetric("relay_events_delivered_total", equals(10000))
	daemon.awaitMetric("relay_spans_sampled_total", equals(10000))
	daemon.awaitMetric("relay_spans_exported_total", equals(0))
	daemon.stopCleanly()

	t.Setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon")
	committed := d.insert("a1")
	drained := d.drain()
	d.expectOnce(committed, drained)
	testkit.Check(t, contains(drained.Log(), "OTEL_EXPORTER_OTLP_PROTOCOL: use http/protobuf or grpc"))
}
