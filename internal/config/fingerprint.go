package config

import (
	"cmp"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/pgname"
	"github.com/relay/relay/internal/route"
)

// The keys that make up a route's fingerprint. Stored fingerprints depend on these lists.
// A key that a config leaves out adds nothing, so a new key can join a list safely.
var (
	destinationKeys   = []string{"topic", "queue_url", "topic_arn", "bus", "stream", "subject", "region"}
	serverKeys        = []string{"brokers", "url", "endpoint"}
	sinkContentKeys   = []string{"converter", "cloudevents", "source", "detail_type"}
	sourceContentKeys = []string{"preset", "columns", "constants", "include_columns", "exclude_columns", "topic_prefix", "attribute"}
)

// fingerprint takes a source and a sink that have been built, so their keys are valid.
func (d *decoder) fingerprint(source, sink place, filter route.Filter) identity.Fingerprint {
	f := identity.Fingerprint{Source: d.word(source, "type"), Sink: d.word(sink, "type"), Reads: d.reads(source)}
	destination := d.settings(sink, destinationKeys...)
	destination = appendList(destination, "account", d.account(sink))
	for _, key := range serverKeys {
		for _, server := range d.words(sink, key) {
			f.Servers = append(f.Servers, identity.Hash(withoutLogin(server)))
		}
	}
	if f.Sink == "webhook" {
		address, _ := cutQueryTokens(d.word(sink, "url"))
		destination, f.Servers = []string{withoutLogin(address)}, nil
	}
	f.Destination = identity.Hash(append(destination, f.Sink)...)
	f.Login = d.login(sink, f)

	format := "raw"
	if slices.Contains(headerless, f.Sink) {
		format = "envelope"
	}
	content := []string{cmp.Or(d.word(sink, "format"), format)}
	content = appendList(appendList(content, "aggregate_type", filter.AggregateTypes), "event_type", filter.EventTypes)
	for _, condition := range filter.Headers {
		content = appendList(content, "header."+condition.Name, condition.Values)
	}
	f.Content = identity.Hash(slices.Concat(content, d.settings(sink, sinkContentKeys...), d.settings(source, sourceContentKeys...))...)
	return f
}

// account is the AWS account of a sink's role, if only that tells which account has its bus or stream.
func (d *decoder) account(sink place) []string {
	name := cmp.Or(d.word(sink, "bus"), d.word(sink, "stream"))
	if name == "" && d.word(sink, "type") != "eventbridge" || strings.HasPrefix(name, "arn:") {
		return nil
	}
	if parts := strings.Split(d.word(sink, "role_arn"), ":"); len(parts) > 4 {
		return parts[4:5]
	}
	return nil
}

// reads leaves out the database, since the fingerprint is stored in it.
func (d *decoder) reads(source place) string {
	capture, tables := cmp.Or(d.word(source, "capture"), "outbox"), slices.Concat(d.words(source, "table"), d.words(source, "tables"))
	if capture == "outbox" && len(tables) == 0 {
		tables = []string{"outbox"}
	}
	for i, table := range tables {
		if name, err := pgname.Parse(table); err == nil {
			tables[i] = strings.TrimPrefix(name.Sanitize(), `"public".`)
		}
	}
	return identity.Hash(appendList(append(d.settings(source, "prefix"), capture), "tables", tables)...)
}

// settings lists the keys that are set, with their values. The order of a list or a mapping does not matter.
func (d *decoder) settings(parent place, keys ...string) (settings []string) {
	for _, key := range keys {
		at, found := d.child(parent, key)
		if !found {
			continue
		}
		values := d.words(parent, key)
		entries, _ := d.entries(at) // Only a mapping has any.
		for _, entry := range entries {
			values = append(values, d.settings(at, entry.key)...)
		}
		settings = appendList(settings, key, values)
	}
	return settings
}

// words is a key's value or list of values. A mapping has none.
func (d *decoder) words(parent place, key string) (words []string) {
	if at, found := d.child(parent, key); found && at.node.Kind != yaml.MappingNode {
		d.decodeList(at, reflect.ValueOf(&words).Elem())
	}
	return words
}

func appendList(settings []string, key string, values []string) []string {
	if len(values) == 0 {
		return settings
	}
	return append(settings, fmt.Sprintf("%s=%q", key, slices.Sorted(slices.Values(values))))
}

// withoutLogin drops a URL's user and password, which may change while the destination stays.
func withoutLogin(address string) string {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Host == "" {
		return address[strings.LastIndexByte(address, '@')+1:]
	}
	parsed.User = nil
	return parsed.String()
}
