package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/testkit"
)

// printedSchema reads the schema back from its JSON, as an editor does.
func printedSchema(t *testing.T) *jsonschema.Resolved {
	var schema jsonschema.Schema
	printed := testkit.Must(json.Marshal(testkit.Must(config.Schema(adapters))(t)))(t)
	testkit.Check(t, json.Unmarshal(printed, &schema))
	return testkit.Must(schema.Resolve(nil))(t)
}

func validate(t *testing.T, schema *jsonschema.Resolved, text string) error {
	var document map[string]any
	testkit.Check(t, yaml.Unmarshal([]byte(text), &document))
	return schema.Validate(document)
}

// shippedConfigs returns the text of each config that uses only built-in types.
func shippedConfigs(t *testing.T) map[string]string {
	texts := map[string]string{"the starter": testkit.Must(config.Starter("", nil, adapters))(t)}
	paths := testkit.Must(filepath.Glob("../../configs/*.yaml"))(t)
	for _, path := range append(paths, "../../deploy/relay.yaml", "../../examples/saga/relay.yaml") {
		texts[path] = string(testkit.Must(os.ReadFile(path))(t))
	}
	return texts
}

func TestShippedConfigsFitTheSchema(t *testing.T) {
	schema := printedSchema(t)
	for name, text := range shippedConfigs(t) {
		if err := validate(t, schema, text); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestSchemaRefusesMistakes(t *testing.T) {
	const good = `
x-shared: &shared {timeout: 5s}
pipelines:
  app:
    source: {type: postgres-poll, url: "${URL}", batch_size: 100}
    sinks:
      events: {<<: *shared, type: kafka, brokers: [a:1], topic: t, tls: true, on_reject: park, limits: {buffer: 1MiB, observe: true}}
    targets:
      dead: {type: stdout}`
	schema := printedSchema(t)
	testkit.Check(t, validate(t, schema, good))
	for right, wrong := range map[string]string{
		"x-shared":        "shared",
		"    sinks:":      "    sink:",
		"postgres-poll":   "postgres-pol",
		`url: "${URL}", `: "",
		"batch_size: 100": "batch_size: many",
		"100":             "0",
		"batch_size":      "take_over",
		"type: kafka, ":   "",
		"topic":           "queue_url",
		"[a:1]":           "{a: 1}",
		"tls: true":       "tls: {ca: x}",
		"tls: true,":      "tls: maybe,",
		"park":            "parking",
		"5s":              "5",
		"timeout: 5s":     "timeout: 5 seconds",
		"1MiB":            "large",
		"observe: true":   "observe: 1",
		"type: stdout":    "type: stdout, on_reject: park",
	} {
		if validate(t, schema, strings.Replace(good, right, wrong, 1)) == nil {
			t.Errorf("it accepts %q in place of %q", wrong, right)
		}
	}
}

// requiredKeys has, for each type, the least that relay accepts.
var requiredKeys = map[string]string{
	"postgres-poll": "url: 'postgres://db/app'", "postgres-wal": "url: 'postgres://db/app'",
	"dynamodb-streams": "table: orders", "dynamodb-kinesis": "table: orders",
	"kafka": "brokers: [a:1], topic: t", "nats": "url: 'nats://a', subject: s", "webhook": "url: 'https://a/'", "stdout": "",
	"sqs": "queue_url: 'https://sqs.eu-west-1.amazonaws.com/1/q'", "sns": "topic_arn: 'arn:aws:sns:eu-west-1:123456789012:t'",
	"kinesis": "stream: s, region: eu-west-1", "eventbridge": "bus: b, region: eu-west-1",
}

// schemaKey is one key of a source or a sink, with a function that writes a config in which it has a value.
type schemaKey struct {
	*jsonschema.Schema
	path   string
	config func(value string) string
}

func schemaKeys(root *jsonschema.Schema) (keys []schemaKey) {
	const file = "pipelines: {p: {source: {%s}, sinks: {s: {%s}}}}"
	seen := map[*jsonschema.Schema]bool{} // Every sink refers to the same definitions of the keys that all sinks have.
	var walk func(section schemaKey)
	walk = func(section schemaKey) {
		for name, schema := range section.Properties {
			if definition, isReference := strings.CutPrefix(schema.Ref, "#/definitions/"); isReference {
				schema = root.Definitions[definition]
			}
			if seen[schema] {
				continue
			}
			seen[schema] = true
			key := schemaKey{schema, section.path + "." + name, func(value string) string { return section.config("{" + name + ": " + value + "}") }}
			keys = append(keys, key)
			walk(key)
		}
	}
	pipeline := root.Properties["pipelines"].AdditionalProperties
	for _, variant := range slices.Concat(pipeline.Properties["source"].AllOf, pipeline.Properties["sinks"].AdditionalProperties.AllOf) {
		name := fmt.Sprint(variant.If.Properties["type"].Enum[0])
		walk(schemaKey{variant.Then, name, func(mapping string) string {
			own := fmt.Sprintf("<<: [%s, {type: %s, %s}]", mapping, name, requiredKeys[name])
			if strings.HasPrefix(mapping, "{converter:") {
				own += ", format: debezium"
			} else if strings.HasPrefix(mapping, "{cloudevents:") {
				own += ", format: cloudevents"
			}
			if _, isSource := adapters.Sources[name]; isSource {
				return fmt.Sprintf(file, own, "type: stdout")
			}
			return fmt.Sprintf(file, "type: postgres-poll, "+requiredKeys["postgres-poll"], own)
		}})
	}
	return keys
}

func TestSchemaAcceptsWhatRelayDoes(t *testing.T) {
	spellings := []string{
		"null", "''", "16", "'16'", "1_000", "0x10", "1e3", "true", "'Yes'", "off", "word", "1.5s", "1h 30m", "7d", "1.5 MiB", "64kb",
		"[a, 1]", "'a, b'", "{}", "{a: b}", "{a: [b]}", "'${NAME:-16}'", "'${NAME:-true}'", "'${NAME:-1s}'",
	}
	codeSpan := regexp.MustCompile("`([\\w-]+)`")
	schema := printedSchema(t)
	accepted := map[string]bool{}
	for _, key := range schemaKeys(schema.Schema()) {
		values := slices.Clone(spellings)
		for _, match := range codeSpan.FindAllStringSubmatch(key.Description, -1) {
			values = append(values, match[1])
		}
		for _, value := range values {
			text := key.config(value)
			if _, err := config.Parse("relay.yaml", []byte(text), adapters, noVariables); err != nil {
				continue
			}
			name, _, _ := strings.Cut(key.path, ".")
			accepted[name] = true
			if err := validate(t, schema, text); err != nil {
				t.Errorf("relay accepts %s: %s, and the schema does not: %v", key.path, value, err)
			}
		}
	}
	if len(accepted) != len(builtIn) {
		t.Errorf("relay accepted configs of only these types: %v", accepted)
	}
}

func TestSchemaOffersOnlyValuesThatRelayKnows(t *testing.T) {
	offered := 0
	for _, key := range schemaKeys(printedSchema(t).Schema()) {
		if key.Description == "" && key.Properties == nil {
			t.Errorf("%s has no description", key.path)
		}
		if key.AnyOf == nil {
			continue
		}
		// Some values need other keys. Their error then differs from that of a value which does not exist.
		errorFor := func(value string) string {
			_, err := config.Parse("relay.yaml", []byte(key.config(value)), adapters, noVariables)
			return strings.ReplaceAll(fmt.Sprint(err), `"`+value+`"`, "")
		}
		for _, value := range key.AnyOf[0].Enum {
			offered++
			if text := errorFor(fmt.Sprint(value)); text == errorFor("no-such-value") {
				t.Errorf("%s: %v is taken like an unknown value: %s", key.path, value, text)
			}
		}
	}
	if offered == 0 {
		t.Error("the schema offers no value")
	}
}

func noVariables(string) (string, bool) { return "", false }
