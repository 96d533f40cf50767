package main

import (
	"strings"
	"testing"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/testkit"
)

func fingerprintOf(t *testing.T, source, sink string) identity.Fingerprint {
	t.Helper()
	text := "pipelines: {p: {source: {" + source + "}, sinks: {s: {" + sink + "}}}}"
	return testkit.Must(config.Parse("relay.yaml", []byte(text), adapters, func(string) (string, bool) { return "", false }))(t).Routes()[0].Identity
}

func TestFingerprint(t *testing.T) {
	const (
		poll    = "type: postgres-poll, url: 'postgres://u:secret@db/app'"
		kafka   = "type: kafka, brokers: ['k1:9092', 'k2:9092'], topic: t, filter: {event_type: [a, b]}"
		bus     = "type: eventbridge, bus: orders, region: eu-west-1, role_arn: 'arn:aws:iam::111111111111:role/relay'"
		queue   = "type: sqs, queue_url: 'https://sqs.eu-west-1.amazonaws.com/333333333333/q.fifo', role_arn: 'arn:aws:iam::111111111111:role/relay'"
		webhook = "type: webhook, url: 'https://example.test/in', secret: whsec_cmVsYXktdGVzdC1zZWNyZXQtb2YtMzItYnl0ZXMhISE="
	)
	edit := strings.NewReplacer
	for _, c := range []struct {
		sink   string
		change *strings.Replacer
		same   bool
	}{
		{kafka, edit("u:secret@db", "v:rotated@pooler"), true},
		{kafka, edit("postgres-poll", "postgres-wal"), true},
		{kafka, edit("postgres-poll", "postgres-poll, table: public.outbox, capture: outbox, retention: 1h, start: latest"), true},
		{kafka, edit("'k1:9092', 'k2:9092'", "'k3:9092, k2:9092'"), true},
		{kafka, edit("[a, b]", "[b, a]"), true},
		{kafka, edit("topic: t", "topic: t, format: raw, compression: zstd, exactly_once: true, limits: {rate: 5}"), true},
		{webhook, edit("whsec_cm", "whsec_xx"), true},
		{kafka, edit("postgres-poll", "postgres-poll, table: outbox_v2"), false},
		{kafka, edit("postgres-poll", "postgres-poll, columns: {payload: body}"), false},
		{kafka, edit("k1", "k3", "k2", "k4"), false},
		{kafka, edit("topic: t", "topic: u"), false},
		{kafka, edit("[a, b]", "[a]"), false},
		{kafka, edit("topic: t", "topic: t, format: cloudevents"), false},
		{webhook, edit("/in", "/other"), false},
		{bus, edit("role/relay", "role/other"), true},
		{bus, edit("111111111111", "222222222222"), false},
		{queue, edit("111111111111", "222222222222"), true},
	} {
		source, sink := c.change.Replace(poll), c.change.Replace(c.sink)
		if got := fingerprintOf(t, poll, c.sink).SameEvents(fingerprintOf(t, source, sink)); got != c.same {
			t.Errorf("{%s} to {%s}: the same events: %t", source, sink, got)
		}
	}
	// A stored fingerprint must keep its meaning in later releases.
	const stored = `{"name":"p/s","source":"postgres-poll","sink":"kafka","reads":"5bfd3c3e6a9dd59f","destination":"264df9d2693b392f","servers":["0afe7652c49041af","c8b6887b74017a71"],"content":"877a0cec60b36eb5"}`
	if got := identity.NewRecord(identity.Naming{Name: "p/s", Fingerprint: fingerprintOf(t, poll, kafka)}, nil).Encode(); got != stored {
		t.Errorf("the stored form is %s", got)
	}
}

func TestLoginIsNoPartOfTheDestination(t *testing.T) {
	const poll, long, other = "type: postgres-poll, url: 'postgres://db/app'", "k3Jx9QmZ7pLw2VtB8nRc", "Yh5Ds1GfA6uEo4XiN0qT"
	for _, c := range []struct{ sink, first, second, difference string }{
		{"type: webhook, url: 'https://example.test/in?token=%'", long, other, "another login"},
		{"type: webhook, url: 'https://example.test/in?a=b&code=%'", long, other, "another login"},
		{"type: webhook, url: 'https://%@example.test/in'", long, other, "another login"},
		{"type: webhook, url: 'https://%:pw@example.test/in'", "ann", "bob", "another login"},
		{"type: webhook, url: 'https://example.test/in', authorization: Bearer %", long, other, "another login"},
		{"type: nats, subject: s, url: 'nats://%@example.test'", long, other, "another login"},
		{"type: webhook, url: 'https://example.test/in?code=%'", "de", "fr", "another destination"},
		{"type: webhook, url: 'https://example.test/in?tenant=%'", long, other, "another destination"},
		// Nothing that is stored depends on a password or on a short token.
		{"type: webhook, url: 'https://ann:%@example.test/in'", long, other, ""},
		{"type: webhook, url: 'https://example.test/in?token=%'", "hunter2", "letmein", ""},
	} {
		first, second := fingerprintOf(t, poll, strings.ReplaceAll(c.sink, "%", c.first)), fingerprintOf(t, poll, strings.ReplaceAll(c.sink, "%", c.second))
		if got := first.Difference(second); got != c.difference {
			t.Errorf("{%s}: the difference is %q, want %q", c.sink, got, c.difference)
		}
	}
}
