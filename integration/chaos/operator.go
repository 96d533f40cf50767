package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/relay/relay/integration/testbed"
)

// limitedUser may change relay's tables, and may not drop a slot.
const limitedUser = "limited"

// operatorLanes have what an operator does on an ordinary day.
func (w *world) operatorLanes() []lane {
	return []lane{
		{"deploy", 10 * time.Second, []fault{
			{"rename of every sink", w.deployIsStored, w.roll(func(d *deploy) { d.renames++ })},
			{"edit of the filter", w.deployIsStored, w.roll(func(d *deploy) { d.filtered = !d.filtered })},
		}},
		{"source type", 10 * time.Second, []fault{{"switch of source", w.readyToSwitch, w.withSlots(w.switchSources)}}},
		{"operator", 12 * time.Second, []fault{
			{"init", nil, w.withSlots(w.runInit)},
			{"refused teardown", w.switchIsOver, w.withSlots(w.tryTeardown)},
		}},
	}
}

func (w *world) prepareOperator() error {
	err := testbed.Exec(w.postgres.Primary().URL("postgres"), fmt.Sprintf(`CREATE ROLE %[1]s LOGIN;
		GRANT USAGE ON SCHEMA relay TO %[1]s; GRANT ALL ON ALL TABLES IN SCHEMA relay, public TO %[1]s`, limitedUser))
	if err == nil {
		w.unfiltered, err = ask[string](context.Background(), w, "SELECT min((notes ->> 'identity')::jsonb ->> 'content') FROM relay.routes")
	}
	return cmp.Or(err, os.Mkdir(w.path("operator"), 0o755))
}

type strike = func(context.Context, blow) error

func (w *world) withSlots(work strike) strike {
	return func(ctx context.Context, b blow) error {
		w.slotChanges.Lock()
		defer w.slotChanges.Unlock()
		return work(ctx, b)
	}
}

// roll changes one instance's config and then the other's, so the two disagree for as long as the fault lasts.
func (w *world) roll(change func(*deploy)) strike {
	return func(ctx context.Context, b blow) error {
		instances := []*instance{w.survivor, w.victim}
		apply := func(n int) error { return instances[n%2].reload(func(s *settings) { change(&s.deploy) }) }
		return cmp.Or(apply(b.choice), sleep(ctx, b.lasting), apply(b.choice+1))
	}
}

// readyToSwitch gives a failover and a teardown their turns first. Both wait until a switch is over, which under faults takes long.
func (w *world) readyToSwitch() error {
	if !w.failedOver.Load() || !w.triedTeardown.Load() {
		return errors.New("a failover or a teardown is still to come")
	}
	return nil
}

// switchSources sometimes calls the switch off, and then makes it again.
func (w *world) switchSources(ctx context.Context, b blow) error {
	w.failedOver.Store(false)
	w.triedTeardown.Store(false)
	swap := w.roll(func(d *deploy) { d.switched = !d.switched })
	if b.choice%3 == 0 {
		if err := cmp.Or(swap(ctx, b), sleep(ctx, b.lasting), swap(ctx, b), sleep(ctx, b.lasting)); err != nil {
			return err
		}
	}
	return swap(ctx, b)
}

// deployIsStored returns nil once each Postgres route has run with the latest config.
// A rename that came together with an edit would make a new route.
func (w *world) deployIsStored() error {
	d := w.survivor.deployed()
	for _, i := range []*instance{w.survivor, w.victim} {
		if conflicts, err := testbed.Metric(i.port, "relay_route_conflict", fmt.Sprintf("route=%q", routes[0].nameIn(d))); err != nil || conflicts > 0 {
			return cmp.Or(err, fmt.Errorf("the %s still reports a conflict", i.name))
		}
	}
	var names []string
	for _, r := range routes {
		if r.pipeline != dynamo {
			names = append(names, r.nameIn(d))
		}
	}
	return w.expectCount(len(names), `SELECT count(*) FROM relay.routes, LATERAL (SELECT (notes ->> 'identity')::jsonb) AS stored (identity)
		WHERE identity ->> 'name' = ANY ('{%s}') AND (identity ->> 'content' <> '%s') = %t`, strings.Join(names, ","), w.unfiltered, d.filtered)
}

// switchIsOver returns nil if each Postgres route has a checkpoint of its source type, and only those on the WAL have a slot.
func (w *world) switchIsOver() error {
	d := w.survivor.deployed()
	if d.switched != w.victim.deployed().switched {
		return errors.New("a switch is being rolled out")
	}
	const ofType = "SELECT count(*) FROM relay.routes WHERE route LIKE '%s/%%' AND strpos(route, '@') = 0 AND position ->> 'kind' = 'postgres-%s'"
	return cmp.Or(w.expectCount(slots, ofType, d.reading(poll), poll), w.expectCount(slots, ofType, d.reading(wal), wal),
		w.expectCount(slots, "SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'logical' AND NOT temporary"))
}

func (w *world) expectCount(want int, format string, arguments ...any) error {
	sql := fmt.Sprintf(format, arguments...)
	count, err := ask[int](context.Background(), w, sql)
	if err == nil && count != want {
		err = fmt.Errorf("%d rows, not %d, for %s", count, want, sql)
	}
	return err
}

// operate runs a command with the survivor's config, as a user who reaches Postgres past the proxies.
func (w *world) operate(user string, arguments ...string) (status int, log string, err error) {
	w.survivor.mutex.Lock()
	config := w.survivor.configWith(postgresURL(user, w.postgres.Servers[0].Port, w.postgres.Servers[1].Port))
	w.survivor.mutex.Unlock()
	if err := os.WriteFile(filepath.Join(w.path("operator"), "relay.yaml"), []byte(config), 0o600); err != nil {
		return 0, "", err
	}
	command, err := testbed.StartCommand(w.path("operator"), w.binary, arguments...)
	if err != nil {
		return 0, "", err
	}
	status, log = command.Wait(), command.Log()
	w.journal.note("relay %s exited %d: %.300q", strings.Join(arguments, " "), status, log[max(0, len(log)-300):])
	return status, log, nil
}

// runInit may fail, since other faults go on. It must do no harm either way.
func (w *world) runInit(context.Context, blow) error {
	status, log, err := w.operate("postgres", "init")
	if err == nil && (status > 1 || strings.Contains(log, "panic: ")) {
		err = fmt.Errorf("relay init exited %d:\n%s", status, log)
	}
	return err
}

// tryTeardown is refused while an instance has the lease. When faults have left the route without one, it is refused for the slot.
func (w *world) tryTeardown(_ context.Context, b blow) error {
	if w.switchIsOver() != nil {
		w.journal.note("a switch has begun, so no teardown is tried")
		return nil //nolint:nilerr // That error only describes the switch.
	}
	w.triedTeardown.Store(true)
	d := w.survivor.deployed()
	status, log, err := w.operate(limitedUser, "teardown", route{d.reading(wal), b.choice%2 == 0}.nameIn(d), "--yes")
	if err == nil && status == 0 {
		err = fmt.Errorf("a teardown was not refused:\n%s", log)
	}
	return err
}
