package config_test

import (
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/sink/kafka"
	"github.com/relay/relay/sink/sqs"
	"github.com/relay/relay/sink/stdout"
	"github.com/relay/relay/source/postgres"
)

// The real constructors judge the keys, and these stand in for what they build, so that tests can compare it.
type (
	sourceKeys struct {
		relay.Source
		keys postgres.PollConfig
	}
	sinkKeys[Keys any] struct {
		relay.Sink
		keys Keys
	}
)

func (sourceKeys) Features() relay.SourceFeatures { return relay.SourceFeatures{} }

func (sinkKeys[Keys]) Features() relay.SinkFeatures { return relay.SinkFeatures{} }

func (sourceKeys) Store(string) relay.Store { return nil }

func recorded[Keys any](name string, build func(Keys) (relay.Sink, error)) config.Adapter {
	return config.SinkAdapter(name, func(keys Keys) (relay.Sink, error) {
		_, err := build(keys)
		return sinkKeys[Keys]{keys: keys}, err
	})
}

var adapters = config.NewAdapters(
	config.SourceAdapter("postgres-poll", func(keys postgres.PollConfig) (relay.Source, error) {
		_, err := postgres.NewPoll(keys)
		return sourceKeys{keys: keys}, err
	}),
	recorded("kafka", kafka.New), recorded("sqs", sqs.New), recorded("stdout", stdout.New),
)

const secret = `hunter2: #{"]`

func parse(text string) (config.File, error) {
	return config.Parse("relay.yaml", []byte(text), adapters, func(name string) (string, bool) {
		value, set := map[string]string{"URL": "postgres://db/app", "BROKERS": "a:1, b:2", "SECRET": secret, "EMPTY": "", "N": "8"}[name]
		return value, set
	})
}

const clean = `pipelines:
  flights:
    source:
      type: postgres-poll
      url: postgres://db/app
      retention: 36h
      batch_size: 1000
    sinks:
      events:
        type: kafka
        brokers: [a:1, b:2]
        topic: "{aggregate_type}.events"
        tls: true
        limits:
          in_flight: 8
          buffer: 1MiB
`

func edited(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }

func utf16Text(text string) string {
	var encoded []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		encoded = append(encoded, byte(unit), byte(unit>>8))
	}
	return string(encoded)
}

func TestValuesAndDefaults(t *testing.T) {
	loaded, err := parse(clean)
	if err != nil {
		t.Fatal(err)
	}
	got := loaded.Routes()[0]
	if text := fmt.Sprint(got.Name, got.InFlight, got.Buffer, got.Timeout, got.Backoff, got.LeaseTTL, " ", got.Start); text != "flights/events8 1048576 10s {100ms 30s} 3s earliest" {
		t.Error(text)
	}
	source := sourceKeys{keys: postgres.PollConfig{URL: "postgres://db/app", Retention: 36 * time.Hour, BatchSize: 1000}}
	sink := sinkKeys[kafka.Config]{keys: kafka.Config{Brokers: []string{"a:1", "b:2"}, Topic: "{aggregate_type}.events", TLS: &kafka.TLS{}}}
	if !reflect.DeepEqual(got.Source, source) || !reflect.DeepEqual(got.Sink, sink) {
		t.Errorf("%+v\n%+v", got.Source, got.Sink)
	}
}

var spellings = map[string]string{
	"BOM":             "\ufeff" + clean,
	"CRLF":            edited("\n", "\r\n"),
	"BOM and CRLF":    "\ufeff# note\r\n" + edited("\n", "\r\n"),
	"CR":              edited("\n", "\r"),
	"UTF-16":          utf16Text(edited("\n", "\r\n", "postgres://db/app", "${URL}")),
	"no last newline": strings.TrimSpace(clean),
	"document marks":  "%YAML 1.1\n---\n" + clean + "...\n---\n",
	"YAML 1.2":        "%YAML 1.2\n---\n" + clean,
	"comments":        edited("\n", "  # ${UNSET} é\n\n"),
	"quotes":          edited("type:", `"type":`, "kafka", "'kafka'", ": 8", `: "8"`, "true", `"true"`),
	"block list":      edited("[a:1, b:2]", "\n        - a:1\n        - b:2"),
	"comma list":      edited("[a:1, b:2]", "a:1,b:2"),
	"block scalar":    edited("url: ", "url: >\n        ", "topic: \"{aggregate_type}.events\"", "topic: |-\n          {aggregate_type}.events"),
	"numbers":         edited("1000", "1_000", ": 8", ": 0x8", "1MiB", "1048576"),
	"more numbers":    edited("1000", "1e3", ": 8", ": !!int 08", "1MiB", "1024 kib"),
	"days":            edited("36h", "1d12h"),
	"fractions":       edited("36h", "1.5d"),
	"yes":             edited("true", "Yes"),
	"empty section":   edited("true", "{}"),
	"nulls":           "listen:\nlease: ~\n" + edited("tls: true", "tls: true\n        sasl: null\n        backoff:"),
	"variables":       edited("postgres://db/app", "${URL}", "[a:1, b:2]", "[${BROKERS}]", ": 8", ": ${N:-1}", "36h", "${EMPTY:-36h}", `"{aggregate_type}.events"`, "${UNSET:-{aggregate_type}.events}"),
	"anchors":         "x-base: &base {type: kafka, tls: false}\nx-more: &more {type: sqs}\nx-n: &n 8\n" + edited("type: kafka", "<<: [*base, *more]", ": 8", ": *n"),
	"JSON": `{"pipelines": {"flights": {"source": {"type": "postgres-poll", "url": "postgres://db/app", "retention": "36h", "batch_size": 1000},
	"sinks": {"events": {"type": "kafka", "brokers": ["a:1", "b:2"], "topic": "{aggregate_type}.events", "tls": true, "limits": {"in_flight": 8, "buffer": "1MiB"}}}}}}`,
}

func TestEverySpellingReadsTheSame(t *testing.T) {
	routesOf := func(configuration config.File) []route.Config {
		routes := configuration.Routes()
		for i := range routes {
			routes[i].Stores = nil // No two functions are equal.
		}
		return routes
	}
	want, _ := parse(clean)
	for name, text := range spellings {
		if got, err := parse(text); err != nil || got.Listen != "" || !reflect.DeepEqual(routesOf(got), routesOf(want)) {
			t.Errorf("%s: %v, %+v", name, err, got.Routes())
		}
	}
}

func TestVariablesStayText(t *testing.T) {
	loaded, err := parse(edited("tls: true", "sasl: {mechanism: plain, username: $${USER}$x, password: ${SECRET}}"))
	if err != nil {
		t.Fatal(err)
	}
	if sink, _ := loaded.Routes()[0].Sink.(sinkKeys[kafka.Config]); *sink.keys.SASL != (kafka.SASL{Mechanism: "plain", Username: "${USER}$x", Password: secret}) {
		t.Errorf("%+v", sink.keys.SASL)
	}
}

func TestErrorsGivePlaceAndCure(t *testing.T) {
	const source, sink = "pipelines.flights.source", "pipelines.flights.sinks.events"
	for text, want := range map[string]string{
		"":                              "1: pipelines: at least one is required",
		"- a":                           "1: expected keys and values",
		edited("pipelines", "pipeline"): `1: unknown key "pipeline"; did you mean "pipelines"?`,
		edited("brokers", "broker"):     "11: " + sink + `: unknown key "broker"; did you mean "brokers"?`,
		edited("in_flight", "inFlight"): "15: " + sink + `.limits: unknown key "inFlight"; did you mean "in_flight"?`,
		edited("retention", "zzzzzzzz"): "the keys here are type, start, url",
		edited("kafka", "kafak"):        "10: " + sink + `.type: unknown type "kafak"; did you mean "kafka"?`,
		edited("      type: postgres-poll\n", ""):                             "3: " + source + ".type: required; the types are postgres-poll",
		edited("url: postgres://db/app", ""):                                  "3: " + source + ".url: required",
		edited("db/app", "u:hunter2@db:port/x"):                               "5: " + source + ".url: its port cannot be read",
		edited("postgres://db/app", "${UNSET}"):                               "5: " + source + ".url: the environment variable UNSET is not set",
		edited("postgres://db/app", "${URL"):                                  "5: " + source + ".url: a malformed variable",
		edited("postgres://db/app", "*hunter2"):                               "starts with *",
		edited("36h", "36"):                                                   "6: " + source + `.retention: "36" is not a duration above zero`,
		edited("36h", "-1h"):                                                  "6: " + source + ".retention:",
		edited("36h", "${SECRET}"):                                            `"${SECRET}" is not a duration`,
		edited("1000", "0"):                                                   "7: " + source + ".batch_size:",
		edited("1000", "1000000"):                                             "7: " + source + ".batch_size: too large",
		edited("retention: 36h", "start: now"):                                "6: " + source + `.start: unknown point "now"; use earliest or latest`,
		edited("retention: 36h", "table: a.b.c"):                              "6: " + source + ".table:",
		edited("1MiB", "1 bucket"):                                            "16: " + sink + ".limits.buffer:",
		edited("1MiB", "32"):                                                  "16: " + sink + ".limits.buffer: too small",
		edited(": 8", ": 2.5"):                                                "15: " + sink + ".limits.in_flight:",
		edited("[a:1, b:2]", "[a]"):                                           "11: " + sink + ".brokers: entry 1 is not an address",
		edited("{aggregate_type}", "{type}"):                                  "12: " + sink + `.topic: unknown placeholder "{type}"`,
		edited(".events\"", " events\""):                                      "12: " + sink + ".topic: a topic's name is",
		edited(`"{aggregate_type}.events"`, "{event_type}"):                   "12: " + sink + ".topic: expected a single value; put quotes",
		edited("tls: true", "tls: {ca_file: /none}"):                          "13: " + sink + ".tls.ca_file:",
		edited("tls: true", "sasl: {mechanism: aws-msk-iam}"):                 "13: " + sink + ".sasl.mechanism: aws-msk-iam needs TLS",
		edited("tls: true", "sasl: {password:hunter2}"):                       `key "password" needs a space`,
		edited("tls: true", "compression: zip"):                               "13: " + sink + ".compression: unknown value",
		edited("tls: true", "backoff: {base: 1m}"):                            "13: " + sink + ".backoff.base: longer than backoff.max",
		edited("tls: true", "topic: again"):                                   "13: " + sink + `: key "topic" is already set on line 12`,
		edited("events:", "a/b:"):                                             `9: pipelines.flights.sinks: "a/b" is not a usable name`,
		edited("    sinks:", "\tsinks:"):                                      "not valid YAML",
		clean + "      more: {type: sqs, queue_url: 'https://u:hunter2@q/x'}": "17: pipelines.flights.sinks.more.queue_url: not usable",
		clean + "---\nlisten: off":                                            "18: a second YAML document",
		clean + "listen: 9642":                                                "17: listen: not an address",
		"&a {<<: *a}":                                                         "aliases expand too far",
		clean + strings.Repeat("#", 1<<20):                                    "larger than 1 MiB",
		clean + "# caf\xe9\n":                                                 "UTF-8",
	} {
		_, err := parse(text)
		if _, ok := errors.AsType[*config.Error](err); !ok || !strings.HasPrefix(err.Error(), "relay.yaml:") || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got  %v\nwant %s", err, want)
		}
	}
}

func TestShorthandNamesEachSinkApart(t *testing.T) {
	loaded, err := config.Shorthand("postgres://u:a%24%7Bb@db/app", []string{
		"stdout", "kafka://a:1,b:2/{aggregate_type}.events", "kafka://c:3/{aggregate_type}.events", "https://sqs.eu-west-1.amazonaws.com/1/pay.fifo",
	}, adapters)
	if err != nil {
		t.Fatal(err)
	}
	// These name stored checkpoints, so they must never change.
	want := "default/stdout default/kafka-aggregate_type.events-36c93f61 default/kafka-aggregate_type.events-02a702cd default/sqs-pay.fifo-d98e5a2d"
	if got := strings.Join(loaded.Pipelines[0].RouteNames(), " "); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	for sink, want := range map[string]string{
		"ftp://x": "--sink: give stdout", "https://example.com/hooks/hunter2": "--sink: give stdout",
		"kafka://a:1": "--sink: topic: required", "kafka://u:hunter2@a:1/t": "--sink: brokers:",
	} {
		if _, err := config.Shorthand("postgres://db/app", []string{sink}, adapters); err == nil || !strings.HasPrefix(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", sink, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range spellings {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		// A config can name any file to be read, which is not for a fuzzer to choose.
		if strings.Contains(text, "file") || strings.Contains(text, "ssl") || strings.Contains(text, "service") {
			return
		}
		config.Names([]byte(text))
		loaded, err := parse(text)
		if _, ok := errors.AsType[*config.Error](err); !ok && (err != nil || len(loaded.Routes()) == 0) {
			t.Fatalf("%d routes, and error %#v", len(loaded.Routes()), err)
		}
	})
}

func FuzzShorthand(f *testing.F) {
	for _, seed := range []string{"stdout", "kafka://a:1,b:2/%7Bevent_type%7D", "kafka://a:1/${URL}", "https://sqs.eu-west-1.amazonaws.com/1/pay.fifo", "http://"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, sink string) {
		loaded, err := config.Shorthand("postgres://db/app", []string{sink}, adapters)
		if _, ok := errors.AsType[*config.Error](err); !ok && (err != nil || len(loaded.Routes()) != 1) {
			t.Fatalf("%d routes, and error %#v", len(loaded.Routes()), err)
		}
	})
}
