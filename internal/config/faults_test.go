package config_test

import (
	"strings"
	"testing"

	"github.com/relay/relay/internal/config"
)

// checkFaults requires one line of the error for each wanted text, in order, and no other line.
func checkFaults(t *testing.T, err error, want ...string) {
	t.Helper()
	if err == nil {
		t.Errorf("no error; want %q", want)
		return
	}
	lines := strings.Split(err.Error(), "\n")
	same := len(lines) == len(want)
	for i := 0; same && i < len(want); i++ {
		same = strings.Contains(lines[i], want[i])
	}
	if !same || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("got\n%v\nwant\n%s", err, strings.Join(want, "\n"))
	}
}

func TestEveryFaultOfAFileIsReportedInOrder(t *testing.T) {
	_, err := parse(`listen: 9642
pipelines:
  a:
    source:
      type: postgres-poll
      url: postgres://${DB_USER}:${DB_PASSWORD}@db/app
      batch_size: 1000000
      timeout: soon
      progress: erase
      start: now
    sinks:
      one:
        type: kafak
        brokers: [a]
        compression: zip
        compression: lz4
        limits: {in_flight: 5000, buffer: 1}
        on_reject: drop
      two: {type: sqs, endpoint: nowhere, colour: red}
      three: {type: rabbitmq, exchange: events, vhost: "${VHOST}", timeout: 0}
  b:
    sinks:
      a/b: {type: stdout, format: xml}
lease: 1ms
`)
	checkFaults(t, err,
		":1: listen: not an address",
		":6: pipelines.a.source.url: the environment variable DB_USER", ":6: pipelines.a.source.url: the environment variable DB_PASSWORD",
		":7: pipelines.a.source.batch_size: too large", `:8: pipelines.a.source.timeout: "soon"`, ":9: pipelines.a.source.progress:", ":10: pipelines.a.source.start:",
		":12: pipelines.a.sinks.one.topic: required", `:13: pipelines.a.sinks.one.type: unknown type "kafak"; did you mean "kafka"?`,
		":14: pipelines.a.sinks.one.brokers:", ":15: pipelines.a.sinks.one.compression:", ":16: pipelines.a.sinks.one: key \"compression\" is already set on line 15",
		":17: pipelines.a.sinks.one.limits.in_flight:", ":17: pipelines.a.sinks.one.limits.buffer:", ":18: pipelines.a.sinks.one.on_reject:",
		`:19: pipelines.a.sinks.two: unknown key "colour"; the keys here are`, ":19: pipelines.a.sinks.two.queue_url:", ":19: pipelines.a.sinks.two.endpoint:",
		`unknown type "rabbitmq"; the types are`, "VHOST is not set", ":20: pipelines.a.sinks.three.timeout:",
		":21: pipelines.b.source: required", `:23: pipelines.b.sinks: "a/b" is not a usable name`, `unknown format "xml"`, ":24: lease: too short")
}

func TestOneMistakeIsOneFault(t *testing.T) {
	const topic, tls, retention = `topic: "{aggregate_type}.events"`, "tls: true", "retention: 36h"
	for text, want := range map[string]string{
		edited("postgres://db/app", "${UNSET}"):                                                                   "UNSET is not set",
		edited("[a:1, b:2]", "[${UNSET}]"):                                                                        "UNSET is not set",
		edited("kafka", "${UNSET}"):                                                                               "UNSET is not set",
		edited("brokers", "brokrs"):                                                                               `did you mean "brokers"?`,
		edited("type: kafka", "tpye: kafka"):                                                                      `did you mean "type"?`,
		edited("sinks", "sink"):                                                                                   `did you mean "sinks"?`,
		edited("source", "sorce"):                                                                                 `did you mean "source"?`,
		edited(topic, "format: debezum"):                                                                          "unknown format",
		edited(topic, "", retention, "preset: ${UNSET}"):                                                          "UNSET is not set",
		edited(topic, "", retention, "preset: debezum"):                                                           "unknown preset",
		edited(retention, "preset: ${UNSET}\n      mark: {pending: a, processed: b}"):                             "UNSET is not set",
		edited(tls, "format: ${UNSET}\n        converter: json"):                                                  "UNSET is not set",
		edited(tls, "sasl: {mechanism: plain, username: u, password: ${UNSET}}"):                                  "UNSET is not set",
		edited(tls, "sasl: {mechanism: plain, username: u, password:hunter2}"):                                    "needs a space",
		edited(tls, "tls: maybe\n        sasl: {mechanism: aws-msk-iam}"):                                         "neither true nor false",
		edited(tls, "tls: {cert_file: a.pem, key_file: ${UNSET}}"):                                                "UNSET is not set",
		edited(tls, "backoff: {base: 1m, max: long}"):                                                             "not a duration",
		edited(tls, "filter: {event_type: ${UNSET}}"):                                                             "UNSET is not set",
		edited(tls, "ttl: 1h\n        dead_leter: x"):                                                             `did you mean "dead_letter"?`,
		edited(tls, "dead_letter: x") + "    target: {x: {type: stdout}}":                                         `did you mean "targets"?`,
		edited(tls, "dead_letter: x") + "    targets: {x: {type: stdout, format: y}}":                             "unknown format",
		edited(": 8", ": many\n          reserved: 20"):                                                           "not a whole number",
		edited(retention, "progress: ${UNSET}\n      mark: {pending: a, processed: b}"):                           "UNSET is not set",
		"pipelines:\n  a:\n    source: postgres://db/app\n    sinks: {s: {type: stdout}}":                         "expected keys and values",
		"pipelines:\n  a:\n    source: {type: postgres-poll, url: 'host=db', sinks: {s: {type: stdout}}}":         "it belongs beside source",
		"pipelines:\n  a:\n    source: {type: postgres-poll, url: 'host=db'}\n    sinks: {type: kafka, topic: t}": "each entry needs a name",
		"x-k: &k {type: stdout, format: xml}\n" + clean + "      b: *k\n      c: {<<: *k}\n":                      "unknown format",
	} {
		_, err := parse(text)
		checkFaults(t, err, want)
	}
}

func TestKeysOfOtherToolsPointToTheRightForm(t *testing.T) {
	inSource := func(key string) string { return edited("url: postgres://db/app", key+": hunter2") }
	inSink := func(key string) string { return edited("tls: true", key+": hunter2") }
	for text, want := range map[string]string{
		inSource("password"):      "postgres://USER:${file:PATH}@HOST/DATABASE",
		inSource("password_file"): "postgres://USER:${file:PATH}@HOST/DATABASE",
		inSource("url_file"):      "write `url: ${file:PATH}`",
		inSource("dsn_env"):       "write `url: ${NAME}`",
		inSource("dsn"):           `did you mean "url"?`,
		inSource("host"):          "put it in url",
		inSource("user"):          "put it in url",
		inSource("sslmode"):       "libpq parameter in url",
		inSink("password"):        "password: ${file:PATH}",
		inSink("ssl"):             `did you mean "tls"?`,
		inSink("sasl.mechanism"):  "write it as `sasl: {mechanism: ...}`",
		inSink("ca_file"):         "write it as `tls: {ca_file: ...}`",
		inSink("linger_ms"):       `"linger_ms"; the keys here are`,
		inSink("content_type"):    `"content_type"; the keys here are`,

		edited("brokers", "bootstrap.servers"):                                         "list the servers in brokers",
		edited("topic", "topicName"):                                                   `did you mean "topic"?`,
		edited("topic", "topic_name"):                                                  `did you mean "topic"?`,
		edited("tls: true", "sasl: {mechanism: plain, username: u, password_file: x}"): "write `password: ${file:PATH}`",
	} {
		_, err := parse(text)
		checkFaults(t, err, want)
	}
}

func TestShorthandReportsEveryFlag(t *testing.T) {
	_, err := config.Shorthand("db", []string{"ftp://x", "kafka://a"}, adapters)
	checkFaults(t, err, "--source: give a URL", "--sink: give stdout", "--sink: brokers:", "--sink: topic:")
}

func TestPastedTextIsNamed(t *testing.T) {
	for text, want := range map[string]string{
		"```yaml\n" + clean + "```\n":                   ":1: not valid YAML: this line is a Markdown code fence",
		edited("    sinks:", "\tsinks:"):                ":8: not valid YAML: this line is indented with a tab",
		edited("type: postgres", "type:\u00a0postgres"): ":4: not valid YAML: this line has a no-break",
	} {
		_, err := parse(text)
		checkFaults(t, err, want)
	}
}
