package changes

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

var usersToday = Table{
	Identity: []string{"id"}, Primary: []string{"id"},
	Columns: []TableColumn{{Name: "id", Number: 1}, {Name: "email", Number: 2}, {Name: "name", Number: 3}},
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
			event.Headers = []relay.Header{{Name: format.ChangeKey, Value: test.key}}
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
