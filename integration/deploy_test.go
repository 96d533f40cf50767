package integration

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// recipe is what one of the ways in deploy/ would run.
type recipe struct {
	config    string
	init, run []string
	variables []string
}

// TestDeploymentFilesRelay runs the config and the arguments of each, though not Docker or systemd.
func TestDeploymentFilesRelay(t *testing.T) {
	t.Parallel()
	for name, read := range map[string]func(*testing.T) recipe{"image": imageRecipe, "compose": composeRecipe, "systemd": unitRecipe} {
		t.Run(name, func(t *testing.T) {
			r, d := read(t), newDeployment(t, testbed.SharedPostgres(t))
			broker := testbed.Own(testbed.StartFakeKafka())(t)
			testkit.Check(t, broker.CreateTopic("flight.events", 1))
			testkit.Check(t, os.WriteFile(filepath.Join(d.dir, "relay.yaml"), []byte(r.config), 0o600))
			values := map[string]string{"DATABASE_URL": d.URL, "KAFKA_BROKERS": broker.Address}
			start := func(arguments ...string) *process {
				line := []string{"-i"}
				for _, variable := range r.variables {
					line = append(line, variable+"="+values[variable])
				}
				p := &process{Command: testkit.Must(testbed.StartCommand(d.dir, "env", slices.Concat(line, []string{binary}, arguments)...))(t), t: t}
				t.Cleanup(func() { p.Stop(syscall.SIGKILL) })
				return p
			}

			if setUp := start(r.init...); setUp.Wait() != 0 {
				t.Fatal(setUp.Log())
			}
			committed, port := d.insert("a1", "a2"), testbed.FreePort()
			daemon := start(append(r.run, "--listen", testbed.Loopback(port))...)
			daemon.port = port
			daemon.awaitMetric("relay_events_delivered_total", atLeast(2))
			daemon.stopCleanly()
			d.judge(committed, testkit.Must(broker.Read("flight.events"))(t))
		})
	}
}

func deployFile(t *testing.T, name string) string { return readText(t, "../deploy/"+name) }

// captures returns the pattern's group in each line that it matches.
func captures(t *testing.T, text, pattern string) (groups []string) {
	for _, match := range regexp.MustCompile("(?m)"+pattern).FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	if len(groups) == 0 {
		t.Fatalf("nothing matches %s", pattern)
	}
	return groups
}

func imageRecipe(t *testing.T) recipe {
	r := composeRecipe(t)
	testkit.Check(t, json.Unmarshal([]byte(captures(t, deployFile(t, "Dockerfile"), `^CMD (.*)`)[0]), &r.run))
	return r
}

func composeRecipe(t *testing.T) recipe {
	var compose struct {
		Services map[string]struct {
			Command     []string
			Environment map[string]string
		}
	}
	testkit.Check(t, yaml.Unmarshal([]byte(deployFile(t, "compose.yaml")), &compose))
	r := recipe{config: deployFile(t, "relay.yaml"), init: compose.Services["init"].Command, run: compose.Services["relay"].Command}
	for variable := range compose.Services["relay"].Environment {
		r.variables = append(r.variables, variable)
	}
	return r
}

func unitRecipe(t *testing.T) recipe {
	command := captures(t, deployFile(t, "systemd/relay.service"), `^ExecStart=/usr/bin/relay (.*)`)[0]
	return recipe{
		config: deployFile(t, "relay.yaml"), init: []string{"init"}, run: strings.Fields(strings.ReplaceAll(command, "/etc/relay/", "")),
		variables: captures(t, deployFile(t, "systemd/relay.env"), `^#(\w+)=`),
	}
}
