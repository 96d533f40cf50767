package format_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/released"
)

func encodeForKafka(t *testing.T, name string, event *relay.Event) format.Message {
	t.Helper()
	encoder := testkit.Must(testkit.Must(format.New(format.Keys{Format: name}, format.Kafka))(t).NewEncoder(t.Context(), relay.WriteOptions{}))(t)
	message := testkit.Must(encoder.Encode(t.Context(), event))(t)
	if key := testkit.Must(encoder.AppendKey(t.Context(), nil, event))(t); string(key) != string(message.Key) {
		t.Errorf("the event is partitioned by %q, and has the key %q", key, message.Key)
	}
	return message
}

// Each line of the file has a change as a release parked it, without a typed form, and the record that the release sent for it.
func TestReleasedParkedChangesAreSentAsBefore(t *testing.T) {
	type record struct {
		Key, Body *string
		Headers   [][2]string
	}
	text := func(data []byte) *string {
		if data == nil {
			return nil
		}
		return new(string(data))
	}
	for line := range strings.Lines(released.Read(t, "v1/parked-changes.jsonl")) {
		var want struct {
			Format, Parked string
			record
		}
		testkit.Check(t, json.Unmarshal([]byte(line), &want))
		message := encodeForKafka(t, want.Format, testkit.Must(state.Event(relay.ParkedEvent{Body: []byte(want.Parked)}))(t))
		got := record{Key: text(message.Key), Body: text(message.Body)}
		for _, header := range message.Headers {
			got.Headers = append(got.Headers, [2]string{header.Name, header.Value})
		}
		if !reflect.DeepEqual(got, want.record) {
			t.Errorf("%s was sent as %q", line, message)
		}
	}
}

func TestTypedChangeIsSentTheSameAfterParking(t *testing.T) {
	value := func(text string) relay.Value { return relay.Value{State: relay.ValueText, Text: []byte(text)} }
	id := relay.Column{Name: "id", Type: relay.ColumnType{Kind: relay.KindDecimal, Precision: 5, Scale: 2}}
	table := &relay.Table{Schema: "my app", Name: "t", Key: []relay.Column{id}, Columns: []relay.Column{id, {Name: "a", NotNull: true}, {Name: "b"}}}
	old, moved := relay.Row{value("1.50")}, relay.Row{value("2.00")}
	for eventType, change := range map[string]relay.Change{
		relay.ChangeInsert:    {Key: moved, OtherKey: old, After: relay.Row{moved[0], value(""), {State: relay.ValueUnchanged}}},
		relay.ChangeDelete:    {Key: old, OtherKey: moved, KeyOnly: true, Before: relay.Row{old[0], {State: relay.ValueNull}, {State: relay.ValueNull}}},
		relay.ChangeTombstone: {Key: old, OtherKey: moved},
		relay.ChangeTruncate:  {},
	} {
		change.Table = table
		change.ReadAt = time.Unix(1772361297, 123456789).UTC()
		change.Source = relay.ChangeSource{Connector: "postgresql", Name: "app", Database: "shop", Commit: 1 << 63, Record: 2, Transaction: 3}
		event := &relay.Event{ID: "e", AggregateType: "t", AggregateID: "1.50", Type: eventType, Time: time.Unix(1772361296, 0), Change: &change}
		parked := testkit.Must(state.Event(state.NewParked(1, event, "rejected", time.Now())))(t)
		if !reflect.DeepEqual(parked.Change, event.Change) {
			t.Errorf("%s: %+v came back as %+v", eventType, event.Change, parked.Change)
		}
		// An older release ignores the typed form.
		untyped := *parked
		untyped.Change = nil
		for _, name := range []string{"debezium", "raw", "envelope", "cloudevents"} {
			want := encodeForKafka(t, name, event)
			for _, again := range []*relay.Event{parked, &untyped} {
				if got := encodeForKafka(t, name, again); !reflect.DeepEqual(got, want) {
					t.Errorf("%s in %s:\n got %q\nwant %q", eventType, name, got, want)
				}
			}
		}
		topic := testkit.Must(testkit.Must(format.ParseTemplate("app.{header.__relay.table}"))(t).Append(nil, event))(t)
		if string(topic) != "app.my_app.t" {
			t.Errorf("%s goes to %s", eventType, topic)
		}
	}
}
