package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/testkit"
)

func checkWithoutSecrets(t *testing.T, text string) (config.PartialCheck, error) {
	path := filepath.Join(t.TempDir(), "relay.yaml")
	testkit.Check(t, os.WriteFile(path, []byte(text), 0o600))
	return config.CheckWithoutSecrets(path, adapters, "")
}

// scalarValues lists the single values of a document, and none of its keys.
func scalarValues(node *yaml.Node) (values []*yaml.Node) {
	if node.Kind == yaml.ScalarNode {
		return []*yaml.Node{node}
	}
	for i, child := range node.Content {
		if node.Kind != yaml.MappingNode || i%2 == 1 {
			values = append(values, scalarValues(child)...)
		}
	}
	return values
}

func TestAnyValueMayBeAMissingSecret(t *testing.T) {
	for name, text := range shippedConfigs(t) {
		var document yaml.Node
		testkit.Check(t, yaml.Unmarshal([]byte(text), &document))
		for _, value := range scalarValues(&document) {
			written := *value
			value.SetString("${RELAY_TEST_UNSET}")
			checked, err := checkWithoutSecrets(t, string(testkit.Must(yaml.Marshal(&document))(t)))
			listed := slices.ContainsFunc(checked.Unchecked, func(each *config.Error) bool { return strings.Contains(each.Problem, "RELAY_TEST_UNSET") })
			if err != nil || !listed {
				t.Errorf("%s, without the value on line %d: %v, and not checked are %v", name, value.Line, err, checked.Unchecked)
			}
			*value = written
		}
	}
}

const configWithSecrets = `pipelines:
  app:
    source: {type: postgres-poll, url: "postgres://u:${file:absent/db}@db/app", progress: cursor, retention: 7d}
    sinks:
      events:
        type: kafka
        brokers: ${RELAY_TEST_EMPTY}
        topic: "{aggregate_type}.events"
        tls: {ca_file: absent/ca.pem, cert_file: absent/cert.pem, key_file: absent/key.pem}
        sasl: {mechanism: plain, username: relay, password: "${RELAY_TEST_UNSET}"}
        filter: {event_type: [Booked]}
      bus: {type: nats, url: "nats://a", subject: s, credentials_file: absent/user.creds}
  other:
    source: {type: postgres-wal, url: "postgres://db/app?sslmode=verify-full&sslrootcert=absent/ca.pem"}
    sinks: {out: {type: stdout}}
`

func TestEachMissingSecretIsListed(t *testing.T) {
	t.Setenv("RELAY_TEST_EMPTY", "")
	checked := testkit.Must(checkWithoutSecrets(t, configWithSecrets))(t)
	var got []string
	for _, each := range checked.Unchecked {
		got = append(got, fmt.Sprint(each.Line, " ", strings.TrimPrefix(each.Key, "pipelines.")))
	}
	want := []string{
		"3 app.source.url", "7 app.sinks.events.brokers", "9 app.sinks.events.tls.ca_file", "9 app.sinks.events.tls.cert_file",
		"10 app.sinks.events.sasl.password", "12 app.sinks.bus.credentials_file", "14 other.source.url",
	}
	if !slices.Equal(got, want) || !slices.Equal(checked.Routes, []string{"app/events", "app/bus", "other/out"}) {
		t.Errorf("not checked are %q, and the routes are %q", got, checked.Routes)
	}
}

func TestMissingSecretsHideNoOtherMistake(t *testing.T) {
	for _, each := range []struct{ right, wrong, want string }{
		{"progress: cursor", "progress: cursur", "source.progress"},
		{"progress: cursor, retention: 7d", "progress: delete", "serves one sink"},
		{"7d", "week", "source.retention"},
		{"topic:", "topik:", `unknown key "topik"`},
		{"{aggregate_type}", "{aggregate}", "events.topic"},
		{"mechanism: plain", "mechanism: plane", "sasl.mechanism"},
		{"username: relay, ", "usrname: relay, ", `unknown key "usrname"`},
		{"username: relay, ", "", "sasl.username: required"},
		{"plain, username: relay, password", "oauthbearer, client_id: relay, client_secret", "sasl.token_url: required"},
		{"${RELAY_TEST_UNSET}", "${RELAY TEST}", "malformed variable"},
		{", key_file: absent/key.pem", "", "tls.cert_file"},
		{"ca_file: absent/ca.pem", "ca_file: main.go", "tls.ca_file"},
		{"absent/db", "testdata", "not a regular file"},
		{"subject: s", "subject: 'a b'", "bus.subject"},
		{"sslmode=verify-full", "sslmod=verify-full", "sslmod"},
	} {
		_, err := checkWithoutSecrets(t, strings.Replace(configWithSecrets, each.right, each.wrong, 1))
		if err == nil || !strings.Contains(err.Error(), each.want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("with %q, want only an error with %q, and got: %v", each.wrong, each.want, err)
		}
	}
}

func TestLargestConfigIsCheckedWithoutSecrets(t *testing.T) {
	var text strings.Builder
	text.WriteString("limits: {in_flight: 1000}\npipelines:\n")
	for i := range 1000 {
		fmt.Fprintf(&text, "  p%d: {source: {type: postgres-poll, url: ${RELAY_TEST_UNSET}}, sinks: {s: {type: webhook, url: ${RELAY_TEST_UNSET}}}}\n", i)
	}
	if checked, err := checkWithoutSecrets(t, text.String()); err != nil || len(checked.Unchecked) != 2000 {
		t.Errorf("%d keys are not checked: %v", len(checked.Unchecked), err)
	}
}
