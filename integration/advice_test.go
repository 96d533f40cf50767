package integration

import (
	"regexp"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

var quotedCommand = regexp.MustCompile("`([^`]+)`")

// allAdvice returns the commands that a text has in backquotes and that begin with the prefix.
func allAdvice(text, prefix string) (commands []string) {
	for _, match := range quotedCommand.FindAllStringSubmatch(text, -1) {
		if strings.HasPrefix(match[1], prefix) {
			commands = append(commands, match[1])
		}
	}
	return commands
}

// advice returns the first of them.
func advice(t *testing.T, text, prefix string) string {
	t.Helper()
	commands := allAdvice(text, prefix)
	if len(commands) == 0 {
		t.Fatalf("no advice to run %s in %q", prefix, text)
	}
	return commands[0]
}

// follow runs one of relay's commands as it was printed.
func (d *deployment) follow(status int, command string, further ...string) *process {
	d.t.Helper()
	return d.expect(status, append(strings.Fields(strings.Replace(command, "ROUTE", "app/s1", 1))[1:], further...)...)
}

// No process can tell a route that is gone from one whose process is stopped, so the advice must not drop anything by itself.
func TestAdviceAboutAStoppedRouteLosesNothing(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.parkThreeAndSave(streaming(d.URL))
	pending := d.insert("b1")
	before := d.relayObjects()
	followAll := func(said *process, least int) {
		t.Helper()
		commands := allAdvice(said.Output()+said.Log(), "relay teardown")
		if len(commands) < least {
			t.Fatalf("the advice is only %q", commands)
		}
		for _, command := range commands {
			d.start(strings.Fields(command)[1:]...).Wait()
		}
		if after := d.relayObjects(); after != before {
			t.Fatalf("%q changed the database from\n%s\nto\n%s", commands, before, after)
		}
	}
	followAll(d.expect(0, "doctor"), 0)
	d.writePipelines([2]string{"other", polling(d.URL) + ", progress: delete"})
	followAll(d.expect(1, "init"), 1)
	d.writePipelines([2]string{"other", polling(d.URL)})
	doctor := d.expect(0, "doctor")
	followAll(doctor, 3)
	testkit.Check(t, contains(d.follow(2, advice(t, doctor.Output(), "relay teardown")).Log(), "3 parked events"))

	// While its sink is down, another process's route has a lease and an idle slot.
	d.Exec("UPDATE relay.routes SET holder = 'elsewhere', expires_at = 'infinity' WHERE route = 'app/s1'")
	if said := d.expect(0, "doctor").Output(); strings.Contains(said, "teardown") || strings.Contains(said, "pg_drop_replication_slot('relay") {
		t.Errorf("doctor advises on a route that is running:\n%s", said)
	}
	d.Exec("UPDATE relay.routes SET expires_at = '-infinity'")

	d.configure(streaming(d.URL)+", max_event_size: 1KiB", printed)
	d.expectOnce(pending, d.drain())
}

func TestAdviceEndsAHalt(t *testing.T) {
	t.Parallel()
	d := deployWAL(t, testbed.SharedPostgres(t), printed)
	committed := d.insert("a1")
	d.drain()

	d.expect(0, "pause", "app/s1")
	d.follow(0, advice(t, d.expect(1, "run", "--drain").Log(), "relay resume"))
	d.drain()

	d.Exec(`UPDATE relay.routes SET settled = '\xff'`)
	d.follow(0, advice(t, d.expect(1, "run", "--drain").Log(), "relay checkpoint reset"), "--yes")
	d.drain()

	testkit.Eventually(t, "the slot is dropped", func() bool {
		return testbed.Exec(d.URL, "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()") == nil
	})
	committed = append(committed, d.insert("a2")...)
	reset := advice(t, d.expect(0, "init").Log(), "relay checkpoint reset")
	testkit.Check(t, contains(d.follow(2, reset).Log(), "Add --yes"))
	d.follow(0, reset, "--yes")
	d.expectOnce(committed, d.drain())
}

func TestPreviewOfAResetSaysThatItWouldBeRefused(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.configure(polling(d.URL)+", progress: delete", printed)
	d.expect(0, "init")
	d.expectNoChange(2, "checkpoint reset app/s1 --to latest", "would be refused")
	d.expectNoChange(1, "checkpoint reset app/s1 --to latest --yes", "every pending row is sent")
}
