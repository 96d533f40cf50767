package tracing

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"golang.org/x/time/rate"

	"github.com/relay/relay/internal/panics"
)

// exporter is an otlptrace.Client. It drops what the collector does not take, since newer spans are waiting.
type exporter struct {
	client   *client
	log      *slog.Logger
	exported prometheus.Counter
	warnings rate.Sometimes
}

func newExporter(s settings, log *slog.Logger, exported prometheus.Counter) *exporter {
	return &exporter{client: newClient(s), log: log, exported: exported, warnings: rate.Sometimes{Interval: time.Minute}}
}

func (*exporter) Start(context.Context) error { return nil }

func (e *exporter) Stop(context.Context) error {
	e.client.http.CloseIdleConnections()
	return nil
}

func (e *exporter) UploadTraces(ctx context.Context, spans []*tracepb.ResourceSpans) error {
	var rejected int
	err := panics.Catch(func() (err error) {
		rejected, err = e.client.send(ctx, spans)
		return err
	})
	if err != nil {
		e.warn(err)
		return nil
	}
	sent := 0
	for _, ofResource := range spans {
		for _, ofScope := range ofResource.GetScopeSpans() {
			sent += len(ofScope.GetSpans())
		}
	}
	e.exported.Add(float64(max(0, sent-rejected)))
	if rejected > 0 {
		e.warn(fmt.Errorf("the collector rejected %d of %d spans", rejected, sent))
	}
	return nil
}

func (e *exporter) warn(reason error) {
	e.warnings.Do(func() {
		e.log.Warn("dropping spans that the collector did not take; delivery is not affected", "reason", reason)
	})
}
