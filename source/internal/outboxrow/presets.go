package outboxrow

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
)

// Preset is how another tool lays its outbox out.
type Preset struct {
	Columns Names
	// Optional lists the parts that are empty, and no error, if the table has no column for them.
	Optional []Part
	// TraceColumn, if the table has it, holds the trace context as Java properties.
	TraceColumn string
	// WriterSetsTxID is set if every insert gives the txid, which then needs no default.
	WriterSetsTxID bool
	Envelope       Envelope
}

// Tool is the defaults that fit another tool's outbox.
type Tool struct {
	Preset Preset
	Table  string
	// Progress, Pending and Processed are the defaults of the polling keys "progress" and "mark".
	Progress, Pending, Processed string
}

// Tools has the values of the key "preset".
var Tools = map[string]Tool{
	"debezium": {Preset: Preset{
		Columns:     Names{AggregateType: "aggregatetype", AggregateID: "aggregateid", EventType: "type", CreatedAt: "timestamp"},
		Optional:    []Part{EventType},
		TraceColumn: "tracingspancontext",
	}},
	"aws-sample": {Table: "flights_outbox", Progress: "delete", Preset: Preset{Columns: Names{Seq: "id"}}},
	"eventuate": {Table: "eventuate.message", Progress: "mark", Pending: "0", Processed: "1", Preset: Preset{
		Columns: Names{
			Seq: "id", AggregateType: "destination", AggregateID: "header.PARTITION_ID", EventType: "header.event-type",
			CreatedAt: "creation_time", ProcessedAt: "published",
		},
		Envelope: Eventuate,
	}},
	"watermill": {Table: "watermill_forwarder_topic", Preset: Preset{
		Columns:        Names{Seq: "offset", ID: "uuid", EventType: "header.event_type", TxID: "transaction_id"},
		Optional:       []Part{AggregateID},
		WriterSetsTxID: true,
		Envelope:       Watermill,
	}},
}

// Envelope is what another tool's relay does to a row, beyond picking its columns.
type Envelope int

const (
	// NoEnvelope sends the payload as it is.
	NoEnvelope Envelope = iota
	// Watermill unwraps the message that its forwarder's publisher put in the payload.
	Watermill
	// Eventuate wraps the payload and the headers, as its consumers expect.
	Eventuate
)

// watermillIDHeader is where Watermill's subscribers look for a message's UUID.
const watermillIDHeader = "_watermill_message_uuid"

func (l *Layout) applyEnvelope(row *Row) error {
	switch l.envelope {
	case Watermill:
		return l.unwrapWatermill(row)
	case Eventuate:
		return wrapEventuate(row)
	default:
		return nil
	}
}

func (l *Layout) unwrapWatermill(row *Row) error {
	var wrapped struct {
		Topic    string          `json:"destination_topic"`
		UUID     string          `json:"uuid"`
		Payload  []byte          `json:"payload"`
		Metadata json.RawMessage `json:"metadata"`
	}
	// The decoder's own error could quote the payload.
	if json.Unmarshal(row.Payload, &wrapped) != nil || wrapped.Topic == "" {
		return errors.New("its payload is not the JSON envelope of Watermill's forwarder, with a destination_topic and a payload in base64")
	}
	if wrapped.UUID != "" {
		row.ID = []byte(wrapped.UUID)
	}
	if l.topicIsType {
		row.AggregateType = []byte(wrapped.Topic)
	}
	row.Payload = wrapped.Payload
	row.Headers = wrapped.Metadata
	row.HeadersUnread = false
	return nil
}

func wrapEventuate(row *Row) error {
	headers, err := row.parseHeaders()
	if err != nil {
		return err
	}
	wrapped := struct {
		Payload string            `json:"payload"`
		Headers map[string]string `json:"headers"`
	}{string(row.Payload), make(map[string]string, len(headers))}
	for _, header := range headers {
		wrapped.Headers[header.Name] = header.Value
	}
	if row.Payload, err = json.Marshal(wrapped); err != nil {
		return fmt.Errorf("it cannot be wrapped for Eventuate: %w", err)
	}
	return nil
}

// traceHeaders are the headers that a preset's TraceColumn gives.
var traceHeaders = []string{"traceparent", "tracestate"}

// addTraceContext reads what Java's Properties.store wrote. It escapes only punctuation in these two values.
func addTraceContext(event *relay.Event, properties string) {
	for line := range strings.Lines(properties) {
		if name, value, _ := strings.Cut(strings.TrimSpace(line), "="); value != "" && slices.Contains(traceHeaders, name) {
			setHeader(event, name, strings.ReplaceAll(value, `\`, ""))
		}
	}
}
