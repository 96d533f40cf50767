package integration

import (
	"crypto/rand"
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

const pollingKind, walKind = "postgres-poll", "postgres-wal"

func (d *deployment) useType(kind, keys string, sinks ...destination) {
	d.configure(fmt.Sprintf("type: %s, url: %q%s", kind, d.URL, keys), sinks...)
}

func otherType(kind string) string {
	if kind == pollingKind {
		return walKind
	}
	return pollingKind
}

func inEachDirection(t *testing.T, test func(t *testing.T, d *deployment, from, to string)) {
	for _, from := range []string{pollingKind, walKind} {
		t.Run("from "+from, func(t *testing.T) {
			t.Parallel()
			test(t, newDeployment(t, testbed.SharedPostgres(t)), from, otherType(from))
		})
	}
}

// ownServer is for a test that makes slots often or leaves a transaction open, since a new slot waits for the whole server's transactions.
func ownServer(t *testing.T) *deployment {
	return newDeployment(t, testbed.Own(testbed.StartPostgres())(t))
}

func (d *deployment) checkpointsOf(kind string) int64 {
	return d.Number("SELECT count(*) FROM relay.routes WHERE route NOT LIKE '%@%' AND position->>'kind' = '" + kind + "'")
}

func (d *deployment) awaitType(kind string) {
	d.t.Helper()
	testkit.Eventually(d.t, "the route has switched to "+kind, func() bool { return d.checkpointsOf(kind) > 0 && d.checkpointsOf(otherType(kind)) == 0 })
}

func (d *deployment) leftOfTheWAL() int64 {
	return d.slots() + d.Number("SELECT (SELECT count(*) FROM pg_publication) + (SELECT count(*) FROM relay.slots)")
}

// expectEachOnce judges the output of several commands together.
func (d *deployment) expectEachOnce(committed []history.Event, printers ...*process) {
	d.t.Helper()
	var output strings.Builder
	for _, printer := range printers {
		output.WriteString(printer.Output())
	}
	if repeated := d.judge(committed, testkit.Must(testbed.EnvelopeMessages(output.String()))(d.t)); repeated > 0 {
		d.t.Fatalf("%d repeats", repeated)
	}
}

// expectNoAlarm runs the commands that could take a switch for a gap.
func (d *deployment) expectNoAlarm() {
	d.t.Helper()
	for _, command := range [][]string{{"status"}, {"doctor"}, {"checkpoint", "list", "app/s1"}} {
		p := d.start(command...)
		status := p.Wait()
		if text := p.Output() + p.Log(); status != 0 || regexp.MustCompile(`\bgap\b|halted|lost|fill the disk;`).MatchString(text) {
			d.t.Fatalf("relay %s exited %d:\n%s", command[0], status, text)
		}
	}
}

func TestSwitchWhileBehind(t *testing.T) {
	t.Parallel()
	for _, withInit := range []bool{false, true} {
		t.Run(fmt.Sprint("init ", withInit), func(t *testing.T) {
			t.Parallel()
			d, kind := newDeployment(t, testbed.SharedPostgres(t)), pollingKind
			d.useType(kind, "", printed)
			d.expect(0, "init")
			committed, runs := d.insert("a1", "b1"), []*process{d.drain()}
			for version := 2; version < 8; version += 2 {
				committed = append(committed, d.insert(fmt.Sprint("a", version))...)
				kind = otherType(kind)
				if d.useType(kind, "", printed); withInit {
					d.expect(0, "init")
				}
				committed = append(committed, d.insert(fmt.Sprint("a", version+1), fmt.Sprint("b", version))...)
				d.expectNoAlarm()
				runs = append(runs, d.drain())
				if d.checkpointsOf(kind) != 1 || kind == pollingKind && d.leftOfTheWAL() != 0 {
					t.Fatalf("after a drain with %s, the route has not switched or has left its slot", kind)
				}
			}
			d.expectNoAlarm()
			d.expectEachOnce(append(committed, d.insert("a9")...), append(runs, d.drain())...)
		})
	}
}

func TestSwitchByReloadUnderLoadRepeatsNothing(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d, kind := ownServer(t), pollingKind
	d.useType(kind, ", retention: 1ms", sink)
	d.expect(0, "init")
	app, daemon := d.book(), d.daemon()
	for range 4 {
		// One flight is stuck, so the checkpoint has settled events, and the others must go on while the switch waits.
		queue.Behave(failFlight("RL107"))
		testkit.Eventually(t, "events are settled beyond the position", func() bool {
			return d.Number("SELECT coalesce(max(length(settled)), 0) FROM relay.routes") > 20
		})
		kind = otherType(kind)
		d.useType(kind, ", retention: 1ms", sink)
		daemon.Signal(syscall.SIGHUP)
		before := len(testkit.Must(sink.read())(t))
		testkit.Eventually(t, "the other flights go on", func() bool { return len(testkit.Must(sink.read())(t)) > before+300 })
		queue.Behave(fakesqs.Behaviour{})
		d.awaitType(kind)
	}
	daemon.stopCleanly()
	if repeated := d.audit(app, sink); repeated > 0 || strings.Contains(daemon.Log(), "halted") {
		t.Errorf("%d repeats, or a halt", repeated)
	}
}

func TestSwitchSurvivesKillsAndInstancesThatDisagree(t *testing.T) {
	t.Parallel()
	_, queue := fakeQueue(t, "events")
	topic := transactionalTopic(t)
	d := ownServer(t)
	other := &deployment{Database: d.Database, t: t, dir: t.TempDir()}
	d.useType(pollingKind, ", retention: 1ms", queue, topic)
	other.useType(walKind, ", retention: 1ms", queue, topic)
	d.expect(0, "init")
	app := d.book()
	instances, daemons := [2]*deployment{d, other}, [2]*process{d.daemon(), nil}
	daemons[0].awaitMore(50, "s2")
	other.expect(0, "init")
	daemons[1] = other.daemon()
	for round := range 8 {
		victim, survivor := round%2, daemons[1-round%2]
		switches := strings.Count(survivor.Log(), "switching from")
		daemons[victim].Stop(syscall.SIGKILL)
		if log := daemons[victim].Log(); strings.Contains(log, "halted") {
			t.Fatal(log)
		}
		// Every third round lets the switch finish. The others kill it as it begins, or after its first events.
		switch round % 3 {
		case 0:
			d.awaitType([]string{walKind, pollingKind}[victim])
		case 1:
			testkit.Eventually(t, "a switch begins", func() bool { return strings.Count(survivor.Log(), "switching from") > switches })
		default:
			survivor.awaitMore(20, "s1")
		}
		daemons[victim] = instances[victim].daemon()
	}
	daemons[0].Stop(syscall.SIGKILL)
	daemons[1].Stop(syscall.SIGKILL)
	if repeated := d.audit(app, topic); repeated > 0 {
		t.Errorf("%d repeats on the exactly-once route", repeated)
	}
	d.judge(testkit.Must(app.Bookings())(t), testkit.Must(queue.read())(t))
}

func TestSwitchKeepsACommitThatSpansIt(t *testing.T) {
	t.Parallel()
	d := ownServer(t)
	d.useType(pollingKind, ", timeout: 2s", printed)
	d.expect(0, "init")
	var committed []history.Event
	var runs []*process
	late := d.Session()
	spanDrain := func(kind string, version int) {
		id := fmt.Sprintf("00000000-0000-0000-0000-%012d", version)
		late.Exec(fmt.Sprintf("BEGIN; INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type) VALUES ('%s', 'flight', 'z', 'late')", id))
		committed = append(append(committed, history.Event{ID: id, Aggregate: "z", Version: int64(version)}), d.insert(fmt.Sprint("a", version))...)
		d.useType(kind, ", timeout: 2s", printed)
		runs = append(runs, d.drain())
		late.Exec("COMMIT")
	}
	runs = append(runs, d.drain())
	// No slot can be made beside the open transaction, so the drain polls and leaves the switch for later.
	spanDrain(walKind, 1)
	if err := contains(runs[1].Output(), "a1"); err != nil || d.checkpointsOf(pollingKind) != 1 {
		t.Fatalf("the route did not go on polling: %v", err)
	}
	d.expect(0, "init")
	spanDrain(walKind, 2)
	d.awaitType(walKind)
	spanDrain(pollingKind, 3)
	d.awaitType(pollingKind)
	d.expectEachOnce(committed, append(runs, d.drain())...)
}

func TestSwitchThatIsCalledOffLeavesNoSlot(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := ownServer(t)
	d.useType(pollingKind, "", sink)
	d.expect(0, "init")
	d.drain()
	// A route does not switch while it has an event that it cannot deliver.
	queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Unavailable})
	committed := d.insert("a1")
	d.useType(walKind, "", sink)
	daemon := d.daemon()
	testkit.Eventually(t, "the slot is recorded", func() bool { return d.Number("SELECT count(*) FROM relay.slots") == 1 })
	daemon.stopCleanly()
	queue.Behave(fakesqs.Behaviour{})
	d.useType(pollingKind, "", sink)
	d.drain()
	if d.judge(committed, testkit.Must(sink.read())(t)); d.leftOfTheWAL() != 0 {
		t.Error("a slot or a publication is left")
	}
}

func TestSwitchFinishesABackfill(t *testing.T) {
	t.Parallel()
	queue, sink := fakeQueue(t, "events")
	d := deploy(t, printed)
	d.expect(0, "teardown", "app/s1", "--yes")
	committed := d.insert("a1", "b1", "a2", "c1", "b2", "c2")
	d.useType(walKind, ", batch_size: 2", sink)
	queue.Behave(failFlight("c"))
	daemon := d.daemon()
	daemon.awaitMetric("relay_events_delivered_total", atLeast(4))
	daemon.stopCleanly()
	if d.Number("SELECT count(*) FROM relay.routes WHERE position ? 'backfill'") != 1 {
		t.Fatal("the backfill has finished")
	}
	committed = append(committed, d.insert("a3", "c3")...)
	queue.Behave(fakesqs.Behaviour{})
	d.useType(pollingKind, "", sink)
	d.drain()
	committed = append(committed, d.insert("a4")...)
	d.drain()
	if repeated := d.judge(committed, testkit.Must(sink.read())(t)); repeated > 0 {
		t.Errorf("%d repeats", repeated)
	}
}

func TestHistoryIsReadableAcrossASwitch(t *testing.T) {
	t.Parallel()
	inEachDirection(t, func(t *testing.T, d *deployment, from, to string) {
		topic := sharedTopic(t)
		d.useType(from, "", topic)
		d.expect(0, "init")
		d.insert("a1")
		d.drain()
		d.expect(0, "checkpoint", "save", "app/s1", "before")
		d.insert("a2", "b1")
		check := func(point, want string) {
			t.Helper()
			d.expectNoAlarm()
			d.expect(0, "verify", "app/s1")
			d.expect(0, "verify", "app/s1", "--from", point)
			testkit.Check(t, contains(d.expect(0, "replay", "app/s1", "--from", point, "--dry-run", "--json").Output(), want))
		}
		d.useType(to, "", topic)
		d.expect(0, "checkpoint", "save", "app/s1", "during")
		d.expect(0, "verify", "app/s1")
		d.drain()
		d.insert("a3")
		d.drain()
		check("before", `"events":3,`)
		d.expect(0, "replay", "app/s1", "--from", "during")

		// A reset to the other type's checkpoint switches again, and a new event still has the highest sequence.
		d.insert("a4")
		d.expect(0, "checkpoint", "reset", "app/s1", "--to", "before", "--yes")
		d.drain()
		d.awaitType(to)
		var last testbed.Message
		for _, message := range testkit.Must(topic.read())(t) {
			if message.Headers["aggregate_id"] == "a" && message.Headers["sequence"] > last.Headers["sequence"] {
				last = message
			}
		}
		if last.Headers["event_type"] != "a4" {
			t.Errorf("the highest sequence is that of %v", last.Headers)
		}
		d.expect(0, "checkpoint", "drop", "app/s1", "before")
		d.expect(0, "checkpoint", "drop", "app/s1", "during")
		if d.drain(); to == pollingKind && d.leftOfTheWAL() != 0 {
			t.Error("a slot or the publication is left")
		}
	})
}

func TestParkedEventOutlastsASwitch(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		from      func(string) string
		to        string
		statement string
		slots     int64
	}{
		"to the WAL":      {polling, walKind, insertHuge, 1},
		"to polling":      {streaming, pollingKind, insertHuge, 0},
		"only in the WAL": {streaming, pollingKind, insertHuge + "DELETE FROM outbox;", 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := deployHugeRow(t, test.from, "")
			h.start()
			h.write(test.statement)
			h.awaitParkedPair("max_event_size")
			h.useType(test.to, ", max_event_size: 64KiB", printed)
			h.awaitType(test.to)
			testkit.Eventually(t, "an unneeded slot is dropped", func() bool { return h.slots() <= test.slots })
			if h.relay.stopCleanly(); h.slots() != test.slots {
				t.Errorf("%d slots while the event is parked, want %d", h.slots(), test.slots)
			}
			h.useType(test.to, "", printed)
			h.start()
			h.awaitSent("a1 a2")
			h.expectWholePayload()
			if h.relay.stopCleanly(); test.to == pollingKind && h.leftOfTheWAL() != 0 {
				t.Error("a slot or the publication is left")
			}
		})
	}
}

var adviceSQL = regexp.MustCompile("run `(SELECT pg_drop[^`]*)`")

func TestAdviceAboutALeftoverSlotIsSafeToFollow(t *testing.T) {
	t.Parallel()
	h := deployHugeRow(t, polling, "")
	h.write(insertHuge)
	h.start()
	h.awaitParkedPair("max_event_size")
	h.relay.stopCleanly()
	// The switch is prepared and then called off.
	h.useType(walKind, "", printed)
	if log := h.expect(0, "init").Log(); adviceSQL.MatchString(log) {
		t.Errorf("advice to drop the slot that the config needs: %s", log)
	}
	h.useType(pollingKind, ", max_event_size: 64KiB", printed)
	doctor, setup := h.expect(0, "doctor").Output(), h.expect(0, "init").Log()
	advice := adviceSQL.FindStringSubmatch(setup)
	if advice == nil || !strings.Contains(doctor, "pg_drop_replication_slot") || strings.Contains(setup, "teardown") {
		t.Fatalf("no safe advice in:\n%s\n%s", setup, doctor)
	}
	if h.Exec(advice[1]); h.leftOfTheWAL() != 0 {
		t.Error("the advice left something")
	}
	h.useType(walKind, "", printed)
	h.start()
	h.awaitSent("a1 a2")
	h.awaitType(walKind)
	h.relay.stopCleanly()

	// The route needs its slot until it has switched.
	h.useType(pollingKind, "", printed)
	if log := h.expect(0, "init").Log(); strings.Contains(log, "fill the disk") {
		t.Errorf("advice about a slot in use: %s", log)
	}
}

func TestSwitchReplacesASlotThatCannotBeRead(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]string{
		"slot dropped":        "SELECT pg_drop_replication_slot(slot) FROM relay.slots",
		"publication dropped": "DO $$ BEGIN EXECUTE 'DROP PUBLICATION ' || (SELECT slot FROM relay.slots); END $$",
		"table unpublished":   "DO $$ BEGIN EXECUTE 'ALTER PUBLICATION ' || (SELECT slot FROM relay.slots) || ' DROP TABLE outbox'; END $$",
		"record deleted":      "DELETE FROM relay.slots",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := deploy(t, printed)
			committed, first := d.insert("a1"), d.drain()
			d.useType(walKind, "", printed)
			d.expect(0, "init")
			d.Exec(damage)
			committed = append(committed, d.insert("a2")...)
			second := d.drain()
			d.awaitType(walKind)
			d.expectEachOnce(append(committed, d.insert("a3")...), first, second, d.drain())
		})
	}
}

func TestSwitchFromDeletingOrMarking(t *testing.T) {
	t.Parallel()
	for progress, to := range map[string]string{"delete": walKind, "mark": walKind, "mark, columns: {processed_at: state}, mark: {pending: 1, processed: 0}": pollingKind} {
		t.Run(progress, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.useType(pollingKind, ", progress: mark", printed)
			d.expect(0, "init")
			d.Exec("ALTER TABLE outbox ADD state int NOT NULL DEFAULT 1")
			d.useType(pollingKind, ", progress: "+progress, printed)
			committed, first := d.insert("a1", "b1"), d.drain()
			committed = append(committed, d.insert("a2", "b2")...)
			d.useType(to, "", printed)
			d.expectNoAlarm()
			second := d.drain()
			d.awaitType(to)
			d.expectEachOnce(append(committed, d.insert("a3")...), first, second, d.drain())
		})
	}
}

func TestSwitchToDeletingHaltsWithAWayOut(t *testing.T) {
	t.Parallel()
	inEachDirection(t, func(t *testing.T, d *deployment, from, _ string) {
		d.useType(from, "", printed)
		d.expect(0, "init")
		committed, first := d.insert("a1"), d.drain()
		committed = append(committed, d.insert("a2")...)
		d.useType(pollingKind, ", progress: delete", printed)
		testkit.Check(t, contains(d.expect(3, "run", "--drain").Log(), "with the old config, delete every row, and then reset"))
		d.useType(from, "", printed)
		second := d.drain()
		d.Exec("DELETE FROM outbox")
		d.useType(pollingKind, ", progress: delete", printed)
		d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
		d.expectEachOnce(append(committed, d.insert("a3")...), first, second, d.drain())
		if d.leftOfTheWAL() != 0 {
			t.Error("a slot or the publication is left")
		}
	})
}

func TestSwitchAsAUserWhoOwnsNothing(t *testing.T) {
	t.Parallel()
	owner := deploy(t, printed)
	user, role := &deployment{Database: owner.Database, t: t, dir: t.TempDir()}, "switching_"+strings.ToLower(rand.Text())
	owner.Exec(fmt.Sprintf(`CREATE ROLE %[1]s LOGIN REPLICATION; GRANT SELECT ON outbox TO %[1]s;
		GRANT USAGE ON SCHEMA relay TO %[1]s; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO %[1]s`, role))
	address := testkit.Must(url.Parse(owner.URL))(t)
	address.User = url.User(role)
	committed, first := owner.insert("a1"), owner.drain()

	user.configure(streaming(address.String()), printed)
	refused := user.start("run", "--drain")
	if refused.Wait() == 0 || !strings.Contains(refused.Log(), "run `relay init`") {
		t.Fatal("the user was not told to run init")
	}
	owner.useType(walKind, "", printed)
	owner.expect(0, "init")
	runs := []*process{first, refused}
	// The second switch to the WAL uses the publication that the user could not drop.
	for version, source := range []func(string) string{streaming, polling, streaming, polling} {
		committed = append(committed, owner.insert(fmt.Sprint("a", version+2))...)
		user.configure(source(address.String()), printed)
		runs = append(runs, user.drain())
	}
	if err := contains(runs[len(runs)-1].Log(), "DROP PUBLICATION"); err != nil || owner.slots() != 0 {
		t.Errorf("%d slots are left; %v", owner.slots(), err)
	}
	owner.expectEachOnce(committed, runs...)
}
