// Package tracing exports a span for each attempt to deliver a sampled event,
// as the standard OTEL_* variables direct.
//
// OpenTelemetry's SDK samples, queues and encodes the spans. This package sends them, because each of
// OpenTelemetry's OTLP exporters links all of gRPC, which costs memory even while tracing is off; see docs/reference/tracing.md.
package tracing

import (
	"context"
	"log/slog"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

const (
	// flushTimeout is all that a dead collector can add to a stop.
	flushTimeout = 2 * time.Second
	// longestText bounds a queued span, whatever its event holds.
	longestText = 256
)

// Tracer is safe for concurrent use. A nil one is tracing turned off.
type Tracer struct {
	provider *sdk.TracerProvider
	tracer   trace.Tracer
	sampled  prometheus.Counter
}

// FromEnvironment returns nil unless the variables ask for tracing and make sense. It connects to nothing.
func FromEnvironment(log *slog.Logger, registerer prometheus.Registerer) (*Tracer, error) {
	if on, err := wanted(); !on {
		return nil, err
	}
	settings, err := readSettings()
	if err != nil {
		return nil, err
	}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { log.Warn("tracing has a fault", "reason", err) }))
	service, err := resource.New(context.Background(),
		resource.WithAttributes(attribute.String("service.name", "relay")), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		otel.Handle(err) // The attributes that could be read still apply.
	}
	counter := func(name, help string) prometheus.Counter {
		return promauto.With(registerer).NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	sampled := counter("relay_spans_sampled_total", "Spans queued for export. Served only while tracing is on.")
	exported := counter("relay_spans_exported_total", "Spans that the collector took. The other sampled ones are queued or were dropped.")
	spans, err := otlptrace.New(context.Background(), newExporter(settings, log, exported))
	if err != nil {
		return nil, err
	}
	provider := sdk.NewTracerProvider(sdk.WithResource(service), sdk.WithBatcher(spans))
	return &Tracer{provider: provider, tracer: provider.Tracer("github.com/relay/relay"), sampled: sampled}, nil
}

// Flush waits until the queued spans have been sent or dropped.
func (t *Tracer) Flush(ctx context.Context) error {
	if t == nil {
		return nil
	}
	return t.provider.ForceFlush(ctx)
}

// Close sends the spans that are queued, if the collector is quick to take them.
func (t *Tracer) Close() {
	if t == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
	defer cancel()
	_ = t.provider.Shutdown(ctx) // Running out of time is the only failure.
}

// Call is an attempt that has just ended.
type Call struct {
	Route string
	// Target is set for dead letters.
	Target  string
	Began   time.Time
	Events  []*relay.Event
	Results []relay.Result
}

// Record never waits: a span that finds the queue full is dropped.
func (t *Tracer) Record(call Call) {
	if t == nil {
		return
	}
	name := "send " + call.Route
	ended := trace.WithTimestamp(time.Now())
	options := []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindProducer), trace.WithTimestamp(call.Began)}
	for i, event := range call.Events {
		parent := propagation.TraceContext{}.Extract(context.Background(), (*carrier)(event))
		_, span := t.tracer.Start(parent, name, options...)
		if span.IsRecording() {
			describe(span, call, event, call.Results[i])
			span.End(ended)
			t.sampled.Inc()
		}
	}
}

func describe(span trace.Span, call Call, event *relay.Event, result relay.Result) {
	attributes := append(make([]attribute.KeyValue, 0, 11),
		attribute.String("messaging.operation.type", "send"),
		attribute.String("messaging.message.id", short(event.ID)),
		attribute.Int("messaging.batch.message_count", len(call.Events)),
		attribute.String("relay.route", call.Route),
		attribute.String("relay.aggregate_type", short(event.AggregateType)),
		attribute.String("relay.aggregate_id", short(format.Text(event.AggregateID))),
		attribute.String("relay.event_type", short(event.Type)),
		attribute.String("relay.outcome", result.Outcome.String()),
		attribute.Float64("relay.age_seconds", max(0, call.Began.Sub(event.Time).Seconds())),
	)
	if event.Replay != "" {
		attributes = append(attributes, attribute.String("relay.replay", short(event.Replay)))
	}
	if call.Target != "" {
		attributes = append(attributes, attribute.String("relay.dead_letter", call.Target))
	}
	span.SetAttributes(attributes...)
	if result.Outcome != relay.Accepted {
		reason := result.Outcome.String()
		if result.Err != nil {
			reason = short(result.Err.Error())
		}
		span.SetStatus(codes.Error, reason)
	}
}

// short returns a copy of the text's beginning, since an event's text may share memory with its payload.
// It replaces bytes that are not UTF-8, because one such string would make a whole batch of spans fail to encode.
func short(text string) string {
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), longestText)], "\ufffd"))
}

// carrier lets a propagator read an event's headers.
type carrier relay.Event

func (c *carrier) Get(name string) string {
	for _, header := range c.Headers {
		if strings.EqualFold(header.Name, name) {
			return strings.Clone(header.Value) // A span keeps its tracestate.
		}
	}
	return ""
}

func (*carrier) Set(_, _ string) {}
func (*carrier) Keys() []string  { return nil }
