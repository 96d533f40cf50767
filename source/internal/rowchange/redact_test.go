package rowchange

import (
	"bytes"
	"encoding/json"
	"fmt"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

var usersToday = CurrentTable{
	Identity: []string{"id"}, Primary: []string{"id"},
	Columns: []string{"id", "email", "name"},
}

func TestRedact(t *testing.T) {
	excluding, including := ColumnLists{Today: usersToday, Exclude: []string{"email"}}, ColumnLists{Today: usersToday, Include: []string{"name"}}
	after := func(row string) string { return `{"before":null,"after":` + row + `}` }
	for _, test := range []struct {
		name                     string
		lists                    ColumnLists
		id, key, payload, result string
	}{
		{"both images", excluding, "1", "", `{"before":{"id":1,"email":"a"},"after":{"id":1,"email":null,"name":{"n": 1.10}},"json_null":["after.email"]}`,
			`1 false {"before":{"id":1},"after":{"id":1,"name":{"n": 1.10}}}`},
		{"unchanged", excluding, "1", "", `{"before":null,"after":{"id":1},"unchanged":["email","name"]}`, `1 false {"before":null,"after":{"id":1},"unchanged":["name"]}`},
		{"not included", including, "1", "", after(`{"id":1,"email":"a","name":"n"}`), "1 false " + after(`{"id":1,"name":"n"}`)},
		{"the key's value by chance", excluding, "1", "", after(`{"id":1,"email":"1"}`), "1 false " + after(`{"id":1}`)},
		{"renamed since", excluding, "1", "", after(`{"id":1,"mail":"a","name":"n"}`), "1 false " + after(`{"id":1,"name":"n"}`)},
		{"its neighbour renamed since", excluding, "1", "", after(`{"id":1,"label":"n"}`), "1 false " + after(`{"id":1,"label":"n"}`)},
		{"it was the key", excluding, "a", "", after(`{"id":1,"email":"a"}`), " true " + after(`{"id":1}`)},
		{"it was in the key", excluding, `[1,"a"]`, "", after(`{"id":1,"email":"a"}`), " true " + after(`{"id":1}`)},
		{"a tombstone's key", excluding, "a", `{"email":"a"}`, "", " true "},
		{"Debezium", excluding, "1", `{"id":1}`, `{"before":null,"after":{"id":1,"email":"a"},"op":"c"}`, `1 false {"before":null,"after":{"id":1},"op":"c"}`},
	} {
		event := &relay.Event{AggregateID: test.id}
		if test.payload != "" {
			event.Payload = []byte(test.payload)
		}
		if test.key != "" {
			event.Headers = []relay.Header{{Name: format.HeaderChangeKey, Value: test.key}}
		}
		got := test.lists.Redact(event)
		if result := fmt.Sprintf("%s %t %s", got.AggregateID, got.Fault != nil, got.Payload); result != test.result || got.Fault != nil && got.Headers != nil {
			t.Errorf("%s: got %s, want %s", test.name, result, test.result)
		}
		if test.lists.Redact(got) != got {
			t.Errorf("%s: a second pass changed it again", test.name)
		}
	}
}

func FuzzRedact(f *testing.F) {
	f.Add("1", []byte(`{"before":{"id":1,"email":"a"},"after":{"x":1,"email":2},"unchanged":["email"]}`))
	f.Fuzz(func(t *testing.T, id string, text []byte) {
		got := ColumnLists{Today: usersToday, Exclude: []string{"email"}}.Redact(&relay.Event{AggregateID: id, Payload: text})
		var change map[string]map[string]json.RawMessage
		_ = json.Unmarshal(got.Payload, &change) // What is not an object has no columns.
		if change["before"]["email"] != nil || change["after"]["email"] != nil {
			t.Errorf("%s", got.Payload)
		}
	})
}

func TestRedactTypedChange(t *testing.T) {
	layout := &Layout{Table: "users", Columns: []Column{{Name: "id", Key: true}, {Name: "email"}, {Name: "secret", Hidden: true}, {Name: "name"}}}
	change := Change{Type: relay.ChangeInsert}
	for _, text := range []string{"1", "a@b", "s", "n"} {
		change.After = append(change.After, relay.Value{State: relay.ValueText, Text: []byte(text)})
	}
	event := layout.Event(change, 1000)
	layout.Typed(event, change, relay.ChangeSource{})
	change.After[3].Text[0] = 'x' // A source reuses its memory.
	parked := format.Render(event)

	got := ColumnLists{Today: usersToday, Exclude: []string{"email"}}.Redact(parked)
	fromTyped := format.Render(&relay.Event{Type: got.Type, Change: got.Change})
	for _, payload := range [][]byte{got.Payload, fromTyped.Payload} {
		if !bytes.HasPrefix(payload, []byte(`{"before":null,"after":{"id":"1","name":"n"},`)) {
			t.Errorf("got %s", payload)
		}
	}
	if len(parked.Change.After) != 3 {
		t.Error("the parked event was changed")
	}
	if got := (ColumnLists{Today: usersToday, Exclude: []string{"id"}}).Redact(parked); got.Fault == nil || got.Change != nil {
		t.Errorf("without its key it is %+v", got)
	}
}
