package integration

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// upgradeSteps returns the lines of the script under a heading of the manual.
func upgradeSteps(t *testing.T, heading string) []string {
	script := regexp.MustCompile("(?s)## " + heading + "\n.*?```sh\n(.*?)\n```").FindStringSubmatch(manual(t, "guides/upgrading-postgres.md"))
	if script == nil {
		t.Fatalf("no script under %q", heading)
	}
	return strings.Split(script[1], "\n")
}

// upgradedRoute follows one of the manual's scripts. Its writer writes before each step, unless the script has stopped it.
type upgradedRoute struct {
	*deployment
	steps []string
	// statement writes one event, whose number is %d.
	statement string
	stopped   bool
	written   int
	output    string
}

func (r *upgradedRoute) write() {
	if !r.stopped {
		r.written++
		r.Exec(fmt.Sprintf(r.statement, r.written))
	}
}

// follow returns at the step that upgrades the server, or at the end.
func (r *upgradedRoute) follow() {
	for len(r.steps) > 0 {
		step := r.steps[0]
		r.steps = r.steps[1:]
		r.write()
		switch kind, setsType := strings.CutPrefix(step, "# Set the source's type to "); {
		case setsType:
			r.useType(strings.TrimSuffix(kind, "."), "", printed)
		case strings.HasPrefix(step, "relay "):
			if p := r.expect(0, strings.Fields(strings.ReplaceAll(step, "ROUTE", "app/s1"))[1:]...); strings.HasPrefix(step, "relay run") {
				r.output += p.Output()
			}
		case step == "# Stop the writers.", step == "# Start the writers.":
			r.stopped = !r.stopped
		case step == "# Stop relay.":
		case strings.Contains(step, "run pg_upgrade"):
			return
		default:
			r.t.Fatalf("unknown step %q", step)
		}
	}
}

func TestDocumentedUpgradesOfWALRoutes(t *testing.T) {
	t.Parallel()
	server := testbed.Own(testbed.StartPostgres())(t)
	// pg_upgrade starts the old server without the testbed's arguments, and a server with logical slots needs this.
	testkit.Check(t, testbed.Exec(server.URL("postgres"), "ALTER SYSTEM SET wal_level = logical"))
	const insert = `INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('flight', 'a', 'Booked', '"event-%d"')`
	var routes []*upgradedRoute
	for _, route := range []struct{ heading, keys, statement string }{
		{"With an outbox that polling can read", "", insert},
		{"With any capture", "", insert},
		{"With any capture", ", capture: changes, tables: [notes]", "INSERT INTO notes VALUES (1, 'event-%d') ON CONFLICT (id) DO UPDATE SET body = excluded.body"},
		{"With any capture", ", capture: messages",
			`SELECT pg_logical_emit_message(true, 'outbox', '{"aggregate_type": "flight", "aggregate_id": "a", "event_type": "Booked", "payload": "event-%d"}')`},
	} {
		r := &upgradedRoute{deployment: newDeployment(t, server), steps: upgradeSteps(t, route.heading), statement: route.statement}
		r.Exec("CREATE TABLE notes (id int PRIMARY KEY, body text)")
		r.useType(walKind, route.keys, printed)
		r.expect(0, "init")
		r.output = r.drain().Output()
		r.follow()
		routes = append(routes, r)
	}
	testkit.Check(t, server.UpgradeTo18())
	for _, r := range routes {
		r.follow()
		r.write()
		r.output += r.drain().Output()
		var sent []string
		last := ""
		for _, message := range testkit.Must(testbed.EnvelopeMessages(r.output))(t) {
			sent = append(sent, regexp.MustCompile(`event-\d+`).FindString(string(message.Body)))
			if sequence := message.Headers["sequence"]; sequence <= last {
				t.Errorf("sequence %q follows %q", sequence, last)
			}
			last = message.Headers["sequence"]
		}
		var want []string
		for n := range r.written {
			want = append(want, fmt.Sprint("event-", n+1))
		}
		if fmt.Sprint(sent) != fmt.Sprint(want) || r.checkpointsOf(walKind) != 1 {
			t.Errorf("%s: sent %v, want %v on the WAL", r.statement, sent, want)
		}
	}
}
