package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/internal/config"
)

func TestFilterOrTemplateThatCannotMatchIsRefused(t *testing.T) {
	const (
		changes  = `type: postgres-wal, url: "postgres://127.0.0.1:1/db", capture: changes, tables: [users, s.orders]`
		outbox   = `type: postgres-poll, url: "postgres://127.0.0.1:1/db"`
		dynamodb = `type: dynamodb-streams, table: users, endpoint: "http://127.0.0.1:1", capture: changes`
		kafka    = `type: kafka, brokers: ["127.0.0.1:1"], `
		plain    = "type: stdout"
	)
	for _, test := range []struct{ source, sink, target, want string }{
		{changes, plain + ", filter: {header: {tenant: a}}", plain, "sinks.s.filter.header: matches no event"},
		{changes, plain + ", filter: {aggregate_type: public.users}", plain, "is one of: users, s.orders"},
		{changes, plain + ", filter: {event_type: [insert, UPDATE]}", plain, `"UPDATE" matches no event`},
		{changes, plain + ", filter: {event_type: tombstone}", plain, "filter.event_type: matches no event"},
		{changes, kafka + `topic: "{header.tenant}"`, plain, "sinks.s.topic: no event can fill"},
		{changes, `type: nats, url: "nats://127.0.0.1:1", subject: "a.{header.tenant}"`, plain, "sinks.s.subject: no event can fill"},
		{changes, `type: webhook, url: "http://127.0.0.1:1/{header.tenant}"`, plain, "sinks.s.url: no event can fill"},
		{changes, `type: eventbridge, bus: b, source: s, endpoint: "http://127.0.0.1:1", detail_type: "{header.tenant}"`, plain, "sinks.s.detail_type: no event can fill"},
		{changes, plain + `, format: cloudevents, cloudevents: {source: "/{header.tenant}"}`, plain, "sinks.s.cloudevents.source: no event can fill"},
		{changes, plain, kafka + `topic: "{header.dead_letter_route}"`, "targets.t.topic: no event can fill"},
		{dynamodb, plain + ", filter: {header: {tenant: a}}", plain, "only ttl"},
		{dynamodb, plain + ", filter: {header: {ttl: yes}}", plain, "is one of: true"},
		{dynamodb + ", scan: off", plain + ", filter: {event_type: snapshot}", plain, "matches no event"},
		{dynamodb, plain, kafka + `topic: "{header.tenant}"`, "targets.t.topic: no event can fill"},
		{outbox + ", constants: {event_type: A}", plain + ", filter: {event_type: B}", plain, "is one of: A"},
		{outbox, kafka + `topic: "{header.__relay.table}"`, plain, "only changes in the format debezium"},

		{changes, plain + ", filter: {aggregate_type: [s.orders, gone], event_type: [delete, tombstone]}", plain, ""},
		{changes, plain + ", dead_letter: t", kafka + `topic: "{header.dead_letter_route}"`, ""},
		{changes, kafka + `format: debezium, dead_letter: t, topic: "a.{header.__relay.table}"`, kafka + `topic: "{header.__relay.table}"`, ""},
		{dynamodb, plain + ", filter: {header: {ttl: true}, aggregate_type: users}", plain, ""},
		{outbox, kafka + `topic: "{header.tenant}", filter: {header: {tenant: a}}`, plain, ""},
	} {
		text := fmt.Sprintf("pipelines: {p: {source: {%s}, sinks: {s: {%s}}, targets: {t: {%s}}}}", test.source, test.sink, test.target)
		_, err := config.Parse("relay.yaml", []byte(text), adapters, func(string) (string, bool) { return "", false })
		if (err == nil) != (test.want == "") || !strings.Contains(fmt.Sprint(err), test.want) {
			t.Errorf("%s\ngot %v, want %q", text, err, test.want)
		}
	}
}
