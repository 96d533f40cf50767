package capture

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/jsondepth"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/internal/outline"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

var messageKeys = []string{"id", "aggregate_type", "aggregate_id", "event_type", "payload", "headers", "created_at"}

// Messages decodes the transactional logical messages that have the config's prefix.
type Messages struct {
	Conn *server.Conn
	// Encoding is the database's.
	Encoding string
}

// Describe implements Decoder.
func (*Messages) Describe(context.Context, *pgoutput.Relation, position.Place) error { return nil }

// Decode implements Decoder.
func (m *Messages) Decode(ctx context.Context, events []*relay.Event, message *pgoutput.Message, at position.Place) ([]*relay.Event, error) {
	if message.Kind != pgoutput.Logical || string(message.Prefix) != m.Conn.Config.Prefix {
		return events, nil
	}
	limit := m.Conn.Config.Limits.EventSize
	size := message.Content.Size + len(message.Content.Text)
	if size <= limit {
		text, err := m.toUTF8(ctx, message.Content.Text)
		return append(events, parseMessage(text, at)), err
	}
	var naming outline.Writer
	_, _ = naming.Write(message.Outline) // Only one of the two is there.
	_, _ = naming.Write(message.Content.Text)
	names, err := m.toUTF8(ctx, naming.Object())
	stub := outboxrow.Decoded{Event: parseMessage(names, at), Err: outboxrow.TooLarge(size, limit)}.Stub()
	at.LocateFault(stub)
	return append(events, stub), err
}

// toUTF8 is needed because the server converts a row's text, but not a message's.
func (m *Messages) toUTF8(ctx context.Context, content []byte) ([]byte, error) {
	if m.Encoding == "UTF8" || m.Encoding == "SQL_ASCII" || utf8.Valid(content) && utf8.RuneCount(content) == len(content) {
		return content, nil
	}
	var converted []byte
	err := m.Conn.QueryRow(ctx, "SELECT convert($1::bytea, $2, 'UTF8')", content, m.Encoding).Scan(&converted)
	if pgdb.IsBadEncoding(err) {
		return content, nil
	}
	return converted, err
}

// parseMessage returns a stub, with the content as its payload, if the content is no event.
func parseMessage(content []byte, at position.Place) *relay.Event {
	row, err := messageRow(content, at)
	if err != nil {
		row.Payload = append([]byte{}, content...)
	}
	decoded := row.Decode(at.AppendSequence(nil), at.Mark())
	event := decoded.Event
	if err != nil {
		event.Fault = &relay.Fault{Err: err, AllHeaders: decoded.AllHeaders && row.Headers != nil}
	} else if decoded.Err != nil {
		event.Payload = append([]byte{}, content...)
		event.Fault = &relay.Fault{Err: decoded.Err, AllHeaders: decoded.AllHeaders}
	}
	at.LocateFault(event)
	return event
}

// messageRow reads as much as it can, so that even a stub names its aggregate. It returns the first error.
func messageRow(content []byte, at position.Place) (row outboxrow.Row, err error) {
	var fields map[string]json.RawMessage
	shallow, tooDeep := jsondepth.Truncate(content)
	if !utf8.Valid(content) || json.Unmarshal(shallow, &fields) != nil || fields == nil {
		err = errors.New("the message is not a JSON object in UTF-8")
	} else if tooDeep {
		err = fmt.Errorf("the message is nested more than %d deep", jsondepth.Max)
	}
	text := func(name string, required bool) []byte {
		var value string
		switch raw := fields[name]; {
		case raw != nil && raw[0] == '"' && json.Unmarshal(raw, &value) == nil:
			return append([]byte{}, value...)
		case raw != nil && (raw[0] == '-' || raw[0] >= '0' && raw[0] <= '9'):
			return raw
		case err == nil && (required || raw != nil && string(raw) != "null"):
			err = fmt.Errorf("the message's %s is missing, or neither a string nor a number", name)
		}
		return nil
	}
	row = outboxrow.Row{
		AggregateType: text("aggregate_type", true),
		AggregateID:   text("aggregate_id", string(fields["aggregate_id"]) != "null"),
		EventType:     text("event_type", true),
		ID:            text("id", false),
		Headers:       fields["headers"],
		Fallback:      at.Time,
	}
	if len(row.ID) == 0 {
		row.ID = []byte(at.EventID())
	}
	if payload := fields["payload"]; string(payload) != "null" {
		row.Payload = payload
	}
	for name := range fields {
		if fields["payload"] == nil && err == nil && !slices.Contains(messageKeys, name) {
			err = fmt.Errorf("the message has no payload, but the unknown key %.100q; write \"payload\": null if that is meant", name)
		}
	}
	if written := fields["created_at"]; written != nil {
		row.Time = outboxrow.ParseTime(strings.Trim(string(written), `"`), nil)
	}
	return row, err
}
