package format

import (
	"bytes"
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

func newEncoder(t testing.TB, keys Keys, binding Binding) Encoder {
	t.Helper()
	return testkit.Must(testkit.Must(New(keys, binding))(t).NewEncoder(t.Context(), relay.WriteOptions{}))(t)
}

func encode(t testing.TB, keys Keys, binding Binding, event *relay.Event) Message {
	t.Helper()
	return testkit.Must(newEncoder(t, keys, binding).Encode(t.Context(), event))(t)
}

func TestEncodeIntoAllocatesNothingAndKeepsEarlierHeaderValues(t *testing.T) {
	encoder := newEncoder(t, Keys{}, Kafka)
	var events [50]relay.Event
	for i := range events {
		events[i] = relay.Event{ID: "e", AggregateID: "a", Time: time.Unix(int64(i), 0), Headers: []relay.Header{{Name: "h", Value: "v"}}}
	}
	var buffer Buffer
	var messages [len(events)]Message
	var headers [len(events)][]relay.Header
	allocations := testing.AllocsPerRun(10, func() {
		buffer.Reset()
		for i := range events {
			messages[i], _ = encoder.EncodeInto(t.Context(), &buffer, &events[i])
			headers[i] = append(headers[i][:0], messages[i].Headers...)
			messages[i].Headers = headers[i]
		}
	})
	if allocations > 0 {
		t.Errorf("%v allocations", allocations)
	}
	for i := range events {
		if want := encode(t, Keys{}, Kafka, &events[i]); !reflect.DeepEqual(messages[i], want) {
			t.Errorf("got %v, want %v", messages[i], want)
		}
	}
}

func cloudKeys(mode, source string) Keys {
	return Keys{Format: "cloudevents", CloudEvents: CloudEvents{Mode: mode, Source: source}}
}

func TestBadKeysAreNamed(t *testing.T) {
	for _, bad := range []struct {
		keys Keys
		want string
	}{
		{Keys{Format: "avro"}, "format: unknown"},
		{Keys{Converter: "json"}, "converter: has no use"},
		{Keys{Format: "debezium", Converter: "avro"}, "converter: unknown"},
		{Keys{CloudEvents: CloudEvents{Mode: "binary"}}, "cloudevents: has no use"},
		{cloudKeys("batch", ""), "cloudevents.mode: unknown"},
		{cloudKeys("binary", ""), "cloudevents.mode: binary needs headers"},
		{cloudKeys("", "/{id}"), "cloudevents.source: unknown placeholder"},
		{cloudKeys("", "my app"), "cloudevents.source: not a URI"},
		{cloudKeys("", "https://{aggregate_type}/"), "cloudevents.source: not a URI"},
	} {
		_, err := New(bad.keys, NoHeaders)
		if _, named := errors.AsType[*relay.ConfigError](err); !named || !strings.HasPrefix(err.Error(), bad.want) {
			t.Errorf("%+v: %v, want %s", bad.keys, err, bad.want)
		}
	}
}

// FuzzIdentify also gives the writer's headers and payload every chance to pass for relay's.
func FuzzIdentify(f *testing.F) {
	for _, name := range []string{"id", "replay", "Replay", "ce_id", "ce-replay", "re-play", "time", "specversion", "content-type"} {
		f.Add("a %41é", "", name, []byte(`{"specversion":"1.0","id":"other","replay":"no"}`))
		f.Add("7", "r 1", name, []byte{0xff})
	}
	f.Fuzz(func(t *testing.T, id, replay, name string, payload []byte) {
		Identify(nil, payload)
		if id == "" || !utf8.ValidString(id) || !utf8.ValidString(replay) {
			return
		}
		want := Identity{ID: id, Time: time.Date(2026, 3, 1, 10, 34, 56, 789, time.UTC), Replay: replay}
		event := &relay.Event{ID: id, Time: want.Time, Replay: replay, Payload: payload, Headers: []relay.Header{{Name: name, Value: "forged"}}}
		for _, binding := range []Binding{NoHeaders, Kafka, HTTP, NATS, Attributes} {
			formats := []Keys{{Format: "envelope"}, cloudKeys("structured", "")}
			if binding != NoHeaders {
				formats = append(formats, Keys{}, Keys{Format: "debezium", Converter: "json"}, cloudKeys("binary", ""))
			}
			for _, keys := range formats {
				message := encode(t, keys, binding, event)
				last := map[string]string{}
				for _, header := range message.Headers {
					if binding != NoHeaders {
						last[header.Name] = header.Value
					}
				}
				if got := Identify(func(name string) string { return last[name] }, message.Body); got != want {
					t.Errorf("%+v in binding %d: %+v, want %+v", keys, binding, got, want)
				}
				if binding != NoHeaders && last[HeaderReplay] != replay {
					t.Errorf("%+v in binding %d: the header replay is %q", keys, binding, last[HeaderReplay])
				}
			}
		}
	})
}

func TestForeignMessageHasNoIdentity(t *testing.T) {
	for _, body := range []string{"", "null", "[1]", `{"id":"7","time":"2026-03-01T10:34:56Z"}`} {
		if got := Identify(nil, []byte(body)); got != (Identity{}) {
			t.Errorf("%s: %+v", body, got)
		}
	}
}

// These bytes were captured from Debezium 3.7.
func TestConverters(t *testing.T) {
	const payload, quoted = `{"a": 1, "b": null, "d": 1.10}`, `"{\"a\": 1, \"b\": null, \"d\": 1.10}"`
	const schema = `{"schema":{"type":"string","optional":true,"name":"io.debezium.data.Json","version":1},"payload":`
	for converter, want := range map[string][3]string{
		"string":      {`42`, payload, ""},
		"json":        {`"42"`, quoted, "null"},
		"json-schema": {`{"schema":{"type":"string","optional":false},"payload":"42"}`, schema + quoted + "}", schema + "null}"},
		// Debezium drops the null and the last zero.
		"json-expanded": {`"42"`, `{"a":1,"b":null,"d":1.10}`, "null"},
	} {
		keys := Keys{Format: "debezium", Converter: converter}
		message := encode(t, keys, Kafka, &relay.Event{AggregateID: "42", Payload: []byte(payload)})
		if got := [3]string{string(message.Key), string(message.Body), string(encode(t, keys, Kafka, &relay.Event{}).Body)}; got != want {
			t.Errorf("%s:\n got %s\nwant %s", converter, got, want)
		}
	}
}

func FuzzJavaString(f *testing.F) {
	f.Add("é/<\u007f\u2028\t\x1f😀\"\\")
	f.Fuzz(func(t *testing.T, text string) {
		var decoded string
		quoted := appendJavaString(nil, []byte(text))
		if err := json.Unmarshal(quoted, &decoded); err != nil || utf8.ValidString(text) && decoded != text || bytes.ContainsRune(quoted, '😀') {
			t.Fatalf("%q became %s: %v", text, quoted, err)
		}
	})
}
