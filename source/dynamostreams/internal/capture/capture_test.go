package capture

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/big"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
)

const key = `"Keys":{"id":{"S":"b1"}}`

func envelope(name, change string) string {
	return fmt.Sprintf(`{"eventID":"e1","eventName":%q,"dynamodb":{"ApproximateCreationDateTime":1.7E9,"SequenceNumber":"123",%s}}`, name, change)
}

func events(t *testing.T, mode Mode, text string) []*relay.Event {
	t.Helper()
	checked, err := Check([]byte(text))
	if err != nil {
		t.Fatal(err, text)
	}
	record, err := StreamsRecord(checked)
	if err != nil {
		t.Fatal(err)
	}
	return Capture{Mode: mode, Table: "bookings", Attribute: "outbox"}.Events(&record, 2)
}

func TestValuesBecomePlainJSON(t *testing.T) {
	for attribute, want := range map[string]string{
		`{"N":"12345678901234567890123456789012345678"}`:         `12345678901234567890123456789012345678`,
		`{"N":"-0.10000000000000000000000000000000001"}`:         `-0.10000000000000000000000000000000001`,
		`{"NS":["+.5","007","5.","1E+125"]}`:                     `[0.5,7,1E+125,5]`,
		`{"S":"é \"\\ \u0000 😀"}`:                                `"é \"\\ \u0000 😀"`,
		`{"SS":["b","a"]}`:                                       `["a","b"]`,
		`{"BS":["AP8="]}`:                                        `["AP8="]`,
		`{ "L" : [ {"NULL":true} , {"BOOL":false}, {"L":[]} ] }`: `[null,false,[]]`,
		`{"M":{"z":{"M":{}},"a]":{"B":""}}}`:                     `{"a]":"","z":{}}`,
	} {
		got := events(t, Changes, envelope("INSERT", key+`,"OldImage":{},"NewImage":{"v":`+attribute+`}`))[0]
		if want = `{"before":null,"after":{"v":` + want + `}}`; string(got.Payload) != want || got.Fault != nil {
			t.Errorf("got %s, %v; want %s", got.Payload, got.Err(), want)
		}
	}
}

func TestRemovalByTTLIsMarked(t *testing.T) {
	removal := envelope("REMOVE", `"Keys":{"seat":{"N":"7"},"flight":{"S":"RL1"}},"OldImage":{"seat":{"N":"7"}}`)
	for identity, headers := range map[string][]relay.Header{
		`null`: nil,
		`{"Type":"Service","PrincipalId":"dynamodb.amazonaws.com"}`: {{Name: "ttl", Value: "true"}},
		`{"type":"Service","principalId":"dynamodb.amazonaws.com"}`: {{Name: "ttl", Value: "true"}},
	} {
		got := events(t, Changes, `{"userIdentity":`+identity+`,`+removal[1:])[0]
		want := &relay.Event{
			ID: got.ID, AggregateType: "bookings", AggregateID: `{"flight":"RL1","seat":7}`, Type: "delete", Time: time.Unix(1.7e9, 0), Headers: headers,
			Sequence: "00000002-1-" + strings.Repeat("0", 37) + "1230000", Payload: []byte(`{"before":{"seat":7},"after":null}`),
		}
		if !reflect.DeepEqual(got, want) || len(got.ID) != 36 {
			t.Errorf("got  %+v\nwant %+v", got, want)
		}
	}
}

func TestAttributeGivesTheEventsThatAreNew(t *testing.T) {
	entry := func(id string) string { return `{"M":{"id":{"S":"` + id + `"},"event_type":{"S":"Booked"}}}` }
	list := func(entries ...string) string { return `{"L":[` + strings.Join(entries, ",") + `]}` }
	const null = `{"NULL":true}`
	for _, test := range []struct{ before, after, want string }{
		{null, entry("a"), "a"},
		{entry("a"), entry("a"), ""},
		{entry("a"), entry("b"), "b"},
		{entry("a"), list(entry("c"), entry("a"), entry("b")), "cb"},
		{list(entry("a"), entry("b")), entry("b"), ""},
		{entry("a"), null, ""},
		{`{"S":"junk"}`, `{"S":"junk"}`, ""},
	} {
		var got, last string
		for _, event := range events(t, Attribute, envelope("MODIFY", key+`,"OldImage":{"outbox":`+test.before+`},"NewImage":{"outbox":`+test.after+`}`)) {
			if event.Sequence <= last || event.AggregateType != "bookings" || event.AggregateID != "b1" || event.Payload != nil {
				t.Errorf("%+v", event)
			}
			got, last = got+event.ID, event.Sequence
		}
		if got != test.want {
			t.Errorf("%+v: got %q", test, got)
		}
	}
}

func TestOutboxItemHasTheColumns(t *testing.T) {
	for payload, want := range map[string][]byte{
		`{"S":"{ \"a\": 1 }"}`: []byte(`{ "a": 1 }`), `{"S":""}`: {}, `{"B":"AP8="}`: {0, 255}, `{"M":{"a":{"N":"1"}}}`: []byte(`{"a":1}`), `{"NULL":true}`: nil,
	} {
		change := key + `,"NewImage":{"id":{"N":"7"},"aggregate_type":{"S":"flight"},"aggregate_id":{"S":"RL1"},"event_type":{"S":"Booked"},` +
			`"created_at":{"S":"2026-01-02T03:04:05Z"},"headers":{"M":{"n":{"N":"1"},"gone":{"NULL":true},"a":{"S":"x"}}},"payload":` + payload + `}`
		got := events(t, Outbox, envelope("INSERT", change))[0]
		if !reflect.DeepEqual(got, &relay.Event{
			ID: "7", AggregateType: "flight", AggregateID: "RL1", Type: "Booked", Time: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC),
			Sequence: got.Sequence, Headers: []relay.Header{{Name: "a", Value: "x"}, {Name: "n", Value: "1"}}, Payload: want,
		}) {
			t.Errorf("%s: %+v", payload, got)
		}
		if later := append(events(t, Outbox, envelope("MODIFY", change)), events(t, Outbox, envelope("REMOVE", key))...); len(later) > 0 {
			t.Errorf("an update or a removal gave %+v", later[0])
		}
	}
}

func TestItemCannotPassForAChangeInDebeziumsFormat(t *testing.T) {
	got := events(t, Outbox, envelope("INSERT", key+`,"NewImage":{"event_type":{"S":"Booked"},"headers":{"M":{"__relay.key":{"S":"k"},"a":{"S":"b"}}}}`))
	if len(got) != 1 || fmt.Sprint(got[0].Headers) != "[{a b}]" {
		t.Errorf("%+v", got)
	}
}

func TestInvalidEventIsAStubWithItsRecord(t *testing.T) {
	const valid = `"id":{"S":"a"},"event_type":{"S":"Booked"}`
	deep := strings.Repeat(`{"L":[`, 66) + strings.Repeat("]}", 66)
	headers := strings.Repeat(`"h":{"S":"v"},`, 1000) + `"h":{"S":"v"}`
	for entry, problem := range map[string]string{
		`{"M":{` + valid + `,"payload":` + deep + `}}`:            "nested more than 64 deep",
		`{"M":{` + valid + `,"headers":{"M":{` + headers + `}}}}`: "more than 1000 headers",
		`{"S":"text"}`:                                "must be a map",
		`{"M":{"event_type":{"S":"Booked"}}}`:         "each with an id",
		`{"M":{"id":{"S":"a"}}}`:                      "no event_type",
		`{"M":{` + valid + `,"headers":{"L":[]}}}`:    "headers are not a map",
		`{"M":{` + valid + `,"payload":{"N":"1e"}}}`:  "not a number",
		`{"M":{` + valid + `,"payload":{"B":"!"}}}`:   "base64",
		`{"M":{` + valid + `,"payload":{"X":"new"}}}`: `type "X"`,
	} {
		record := envelope("INSERT", key+`,"NewImage":{"outbox":{"L":[`+entry+`,{"M":{`+valid+`}}]}}`)
		got := events(t, Attribute, record)
		if len(got) != 2 || !strings.Contains(fmt.Sprint(got[0].Err()), problem) || !strings.Contains(got[0].Err().Error(), `record 123 of table bookings, key "b1"`) ||
			!json.Valid(got[0].Payload) || got[0].ID == "" || got[1].Fault != nil {
			t.Errorf("%s: %+v", entry, got[0])
		}
	}
}

func TestKinesisRecord(t *testing.T) {
	read := func(eventID, at, image string) *relay.Event {
		data := fmt.Sprintf(`{"eventID":%q,"eventName":"INSERT","tableName":"bookings","dynamodb":{"ApproximateCreationDateTime":%s,%s,"NewImage":%s}}`, eventID, at, key, image)
		record := KinesisRecord(eventID, time.Now(), []byte(data))
		return Capture{Mode: Changes, Table: "bookings"}.Events(&record, 1)[0]
	}
	first := read("1", "1700000000123", `{"b":{"B":"QVA4PQ=="},"a":{"SS":["x","y"]}}`)
	if string(first.Payload) != `{"before":null,"after":{"a":["x","y"],"b":"AP8="}}` || first.Time.UnixMilli() != 1700000000123 {
		t.Errorf("%s at %v", first.Payload, first.Time)
	}
	if repeat := read("2", "1700000000123000", `{"a":{"SS":["y","x"]},"b":{"B":"QVA4PQ=="}}`); !reflect.DeepEqual(repeat, first) {
		t.Errorf("a copy differs: %+v", repeat)
	}
	if read("1", "1700000000123001", `{"b":{"B":"QVA4PQ=="},"a":{"SS":["x","y"]}}`).ID == first.ID || read("1", "1700000000123", `{"a":{"N":"1"}}`).ID == first.ID {
		t.Error("another change has the same id")
	}
}

func FuzzRecord(f *testing.F) {
	f.Add([]byte(envelope("MODIFY", key+`,"OldImage":{"a":{"NS":["1"]}},"NewImage":{"outbox":{"L":[{"M":{"id":{"S":"\u00e9"},"event_type":{"B":"AA=="},"headers":{"M":{"h":{"BOOL":true}}}}}]}}`)))
	f.Fuzz(func(t *testing.T, data []byte) {
		checked, _ := Check(data)
		records := []Record{KinesisRecord("1", time.Now(), data), ScannedRecord(checked, []string{"eventID"}, time.Now())}
		if record, err := StreamsRecord(checked); err == nil {
			records = append(records, record)
		}
		for _, record := range records {
			for _, mode := range []Mode{Attribute, Outbox, Changes} {
				for _, event := range (Capture{Mode: mode, Table: "bookings", Attribute: "outbox"}).Events(&record, 1) {
					if event.ID == "" || len(event.Sequence) != 55 || event.Fault == nil && (event.Type == "" || mode == Changes && !json.Valid(event.Payload)) {
						t.Errorf("%+v", event)
					}
				}
			}
		}
	})
}

// FuzzWalk compares the walker with encoding/json.
func FuzzWalk(f *testing.F) {
	f.Add([]byte(` {"a\"" : [1, "]\\", {"b":null}] ,"c":-1e3}`))
	f.Add([]byte(`[ true,"x" , [[]],{} ]`))
	f.Fuzz(func(t *testing.T, data []byte) {
		checked, err := Check(data)
		if err != nil {
			return
		}
		wantMembers, members := map[string]json.RawMessage{}, map[string]json.RawMessage{}
		for name, value := range checked.Members() {
			members[name.Text()] = json.RawMessage(value)
		}
		wantElements, elements := []json.RawMessage{}, []json.RawMessage{}
		for value := range checked.Elements() {
			elements = append(elements, json.RawMessage(value))
		}
		if !bytes.Equal(checked, []byte("null")) {
			_, _ = json.Unmarshal(data, &wantMembers), json.Unmarshal(data, &wantElements) // Any other value leaves them empty.
		}
		if !reflect.DeepEqual(members, wantMembers) || !reflect.DeepEqual(elements, wantElements) {
			t.Errorf("got %s %s, want %s %s", members, elements, wantMembers, wantElements)
		}
	})
}

func FuzzNumber(f *testing.F) {
	f.Add("-00.10e+3")
	f.Fuzz(func(t *testing.T, text string) {
		got, err := appendNumber(nil, []byte(text))
		if _, exponent, _ := strings.Cut(strings.ToLower(text), "e"); err != nil || len(exponent) > 4 {
			return
		}
		want, _ := new(big.Rat).SetString(text)
		if value, ok := new(big.Rat).SetString(string(got)); !ok || !json.Valid(got) || value.Cmp(want) != 0 {
			t.Errorf("%q became %q", text, got)
		}
	})
}
