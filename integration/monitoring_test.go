package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
)

const alertsFile, alertCasesFile = "../configs/prometheus/alerts.yml", "testdata/alerts_test.yml"

type alert struct {
	Alert, Expr string
	Annotations map[string]string
}

func readText(t *testing.T, path string) string { return string(testkit.Must(os.ReadFile(path))(t)) }

func readAlerts(t *testing.T) (alerts []alert) {
	var file struct{ Groups []struct{ Rules []alert } }
	testkit.Check(t, yaml.Unmarshal([]byte(readText(t, alertsFile)), &file))
	for _, group := range file.Groups {
		alerts = append(alerts, group.Rules...)
	}
	if len(alerts) == 0 {
		t.Fatal("no alerts")
	}
	return alerts
}

// captured returns the first group of each match.
func captured(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func TestAlertsFireWhenTheyShould(t *testing.T) {
	t.Parallel()
	cases := readText(t, alertCasesFile)
	for _, rule := range readAlerts(t) {
		if !strings.Contains(cases, `alertname="`+rule.Alert+`"`) {
			t.Errorf("no case in %s fires %s", alertCasesFile, rule.Alert)
		}
	}
	testkit.Check(t, testbed.Promtool("check", "rules", alertsFile))
	testkit.Check(t, testbed.Promtool("test", "rules", alertCasesFile))
}

func TestEachAlertHasItsRunbookEntry(t *testing.T) {
	t.Parallel()
	entries := map[string]string{}
	for _, section := range strings.Split(readText(t, "../docs/runbook.md"), "\n### ")[1:] {
		name, body, _ := strings.Cut(section, "\n")
		entries[name] = body
	}
	for _, rule := range readAlerts(t) {
		command := strings.ReplaceAll(rule.Annotations["command"], "{{ $labels.route }}", "ROUTE")
		if !strings.HasPrefix(command, "relay ") || !strings.Contains(entries[rule.Alert], "`"+command+"`") {
			t.Errorf("the runbook has no entry for %s that gives %q", rule.Alert, command)
		}
		if link := rule.Annotations["runbook"]; link != "docs/runbook.md#"+strings.ToLower(rule.Alert) {
			t.Errorf("%s links to %q", rule.Alert, link)
		}
		delete(entries, rule.Alert)
	}
	for name := range entries {
		t.Errorf("the runbook has an entry for %s, which is no alert", name)
	}
}

func TestTheRunbooksCommandsExist(t *testing.T) {
	t.Parallel()
	d := &deployment{t: t, dir: t.TempDir()}
	commands := captured("`(relay [^`]+)`", readText(t, "../docs/runbook.md"))
	slices.Sort(commands)
	for _, command := range slices.Compact(commands) {
		// An unknown flag is an error even here, and an unknown subcommand gets its parent's usage.
		help := d.expect(0, append(strings.Fields(command)[1:], "--help")...).Output()
		testkit.Check(t, contains(help, "Usage:\n  "+captured(`^(relay(?: [a-z]+)+)`, command)[0]))
	}
}

// selectors finds each metric in a query, with its matchers: every name that is no function, keyword or grouping label.
func selectors(query string) (found []string) {
	query = regexp.MustCompile(`\b(by|on) \([^)]*\)|\[[^]]*\]|\w+\(`).ReplaceAllString(query, " ")
	return slices.DeleteFunc(captured(`\b([a-zA-Z_]\w*(?:\{[^}]*\})?)`, query), func(name string) bool {
		return slices.Contains([]string{"sum", "max", "min", "or", "and", "unless"}, name)
	})
}

// runEveryKindOfRoute gives each metric cause to appear.
func runEveryKindOfRoute(t *testing.T) *process {
	queue, sink := fakeQueue(t, "events")
	d, dynamo := newDeployment(t, testbed.SharedPostgres(t)), newDynamoDeployment(t)
	stream := testbed.Own(fakestreams.Start(fakestreams.Options{Shards: 1, Kinesis: true, Others: dynamo.moto.Endpoint}))(t)
	d.Exec("CREATE TABLE seats (id int PRIMARY KEY)")
	config := "pipelines:\n"
	for name, source := range map[string]string{
		"outbox": streaming(d.URL), "messages": streaming(d.URL) + ", capture: messages",
		"seats": streaming(d.URL) + ", capture: changes, tables: [seats]",
		"items": dynamo.source("dynamodb-kinesis", fakestreams.Table, stream.Endpoint, ", stream: "+fakestreams.Table),
	} {
		config += fmt.Sprintf("  %s: {source: {%s}, sinks: {s1: {%s}}}\n", name, source, sink.yaml)
	}
	testkit.Check(t, os.WriteFile(filepath.Join(d.dir, "relay.yaml"), []byte(config), 0o600))
	d.expect(0, "init")
	queue.Behave(refuse(d.insert("a1", "b1")[0].ID))
	d.expect(0, "checkpoint", "save", "outbox/s1", "pinned")
	return d.daemon()
}

func TestDashboardAndAlertsNameOnlyWhatRelayServes(t *testing.T) {
	t.Parallel()
	var dashboard struct {
		Templating struct{ List []struct{ Query string } }
		Panels     []struct {
			Title, Type string
			Targets     []struct{ Expr, LegendFormat string }
		}
	}
	testkit.Check(t, json.Unmarshal([]byte(readText(t, "../configs/grafana/dashboard.json")), &dashboard))
	prometheus := testbed.Own(testbed.StartPrometheus(runEveryKindOfRoute(t).port))(t)
	asGrafanaWould := strings.NewReplacer("$job", "relay", "$route", ".+", "$__rate_interval", "1m")
	expect := func(query string, labels ...string) {
		t.Helper()
		series := testkit.Must(prometheus.Await(asGrafanaWould.Replace(query)))(t)
		for _, label := range labels {
			if series[0][label] == "" {
				t.Errorf("%s has no label %q", query, label)
			}
		}
	}
	expectMetrics := func(query string, labels ...string) {
		t.Helper()
		named := selectors(query)
		if len(named) == 0 {
			t.Errorf("no metric in %s", query)
		}
		for _, selector := range named {
			expect(selector, labels...)
		}
	}
	for _, rule := range readAlerts(t) {
		expectMetrics(rule.Expr, captured(`\$labels\.(\w+)`, rule.Annotations["summary"]+rule.Annotations["command"])...)
	}
	for _, variable := range dashboard.Templating.List[1:] { // The first picks the data source.
		parts := regexp.MustCompile(`^label_values\((.+), (\w+)\)$`).FindStringSubmatch(variable.Query)
		expect(parts[1], parts[2])
	}
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 && panel.Type != "row" {
			t.Errorf("%s has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			expectMetrics(target.Expr)
			expect(target.Expr, captured(`\{\{(\w+)\}\}`, target.LegendFormat)...)
		}
	}
}
