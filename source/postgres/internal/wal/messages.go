package wal

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/relay/relay/internal/jsondepth"
	"github.com/relay/relay/source/internal/outline"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

var messageKeys = []string{"id", "aggregate_type", "aggregate_id", "event_type", "payload", "headers", "created_at"}

// messageCapture takes the transactional logical messages that have the source's prefix.
type messageCapture struct {
	*reader
	encoding string
}

func newMessageCapture(r *reader, encoding string) *messageCapture {
	r.options.Report(ignoredMetric, 0)
	return &messageCapture{r, encoding}
}

func (*messageCapture) describe(context.Context, *pgoutput.Relation) error { return nil }

func (c *messageCapture) decode(ctx context.Context, events []*relay.Event, message *pgoutput.Message, at place) ([]*relay.Event, error) {
	if message.Kind != pgoutput.Logical || string(message.Prefix) != c.source.Prefix {
		return events, nil
	}
	content, limit := message.Content, c.source.Limits.EventSize
	size := content.Size + len(content.Text)
	if size <= limit {
		text, err := c.toUTF8(ctx, content.Text)
		return append(events, parseMessage(text, at)), err
	}
	var naming outline.Writer
	_, _ = naming.Write(message.Outline) // Only one of the two is there.
	_, _ = naming.Write(content.Text)
	names, err := c.toUTF8(ctx, naming.Object())
	stub := outbox.Stub(parseMessage(names, at), outbox.TooLarge(size, limit))
	stub.AllHeaders = false // The outline may have left them out.
	return append(events, at.locateDefect(stub)), err
}

// toUTF8 is needed because the server converts a row's text, but not a message's.
func (c *messageCapture) toUTF8(ctx context.Context, content []byte) ([]byte, error) {
	if c.encoding == "UTF8" || c.encoding == "SQL_ASCII" || utf8.Valid(content) && utf8.RuneCount(content) == len(content) {
		return content, nil
	}
	var converted []byte
	err := c.db.Do(ctx, c.source.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT convert($1::bytea, $2, 'UTF8')", content, c.encoding).Scan(&converted)
	})
	if pgdb.IsBadEncoding(err) {
		return content, nil
	}
	return converted, err
}

// parseMessage returns a stub, with the content as its payload, if that is no event.
func parseMessage(content []byte, at place) *relay.Event {
	row, err := messageRow(content, at)
	if err != nil {
		row.Payload = append([]byte{}, content...)
	}
	event, rowErr := row.Event(at.appendSequence(nil), at.mark())
	event.AllHeaders = event.AllHeaders && (err == nil || row.Headers != nil)
	event.SetFault(err)
	if err == nil && rowErr != nil {
		event.Payload = append([]byte{}, content...)
		event.SetFault(rowErr)
	}
	return at.locateDefect(event)
}

// messageRow reads as much as it can, so that even a stub names its aggregate.
func messageRow(content []byte, at place) (row outbox.Row, err error) {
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
	row = outbox.Row{
		AggregateType: text("aggregate_type", true), AggregateID: text("aggregate_id", string(fields["aggregate_id"]) != "null"), EventType: text("event_type", true),
		ID: text("id", false), Headers: fields["headers"], Fallback: at.time,
	}
	if len(row.ID) == 0 {
		row.ID = []byte(at.id())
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
		row.Time = outbox.ParseTime(strings.Trim(string(written), `"`), nil)
	}
	return row, err
}
