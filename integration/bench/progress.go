package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

const (
	progressTarget = 0.2
	// plainOutboxSQL is relay's outbox without its txid. Vacuum runs only when the scenario says so.
	plainOutboxSQL = `
		CREATE TABLE outbox (
			seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id uuid NOT NULL DEFAULT gen_random_uuid(),
			aggregate_type text NOT NULL, aggregate_id text NOT NULL, event_type text NOT NULL, payload jsonb, headers jsonb,
			created_at timestamptz NOT NULL DEFAULT clock_timestamp()) WITH (autovacuum_enabled = false);`
	markableSQL = `ALTER TABLE outbox ADD processed_at timestamptz; CREATE INDEX ON outbox (seq) WHERE processed_at IS NULL;`
)

// plainTable is an outbox that each run uses up.
type plainTable struct {
	*rig
	progress, url string
}

func (r *rig) newPlainTable(progress string) (plainTable, error) {
	name, err := r.postgres.CreateDatabase()
	r.databases = append(r.databases, name)
	return plainTable{r, progress, r.postgres.URL(name)}, err
}

func (p plainTable) source() string {
	return fmt.Sprintf("{type: postgres-poll, url: %q, progress: %s}", p.url, p.progress)
}

// drain makes the table anew, calls ready, and relays it all. Its rate runs to
// the process's exit, since the last rows are removed after the last append.
func (p plainTable) drain(ready func() error, into *samples) error {
	script, pending := "DROP TABLE IF EXISTS outbox; DROP SCHEMA IF EXISTS relay CASCADE;"+plainOutboxSQL, "true"
	if p.progress == "mark" {
		script, pending = script+markableSQL, "processed_at IS NULL"
	}
	err := p.measure(contender{name: "progress: " + p.progress, events: p.events, start: func(topic string) (program, error) {
		if err := testbed.Exec(p.url, script); err != nil {
			return program{}, err
		}
		s, err := p.newSetup(p.source(), p.kafkaSink("events", topic))
		if err := cmp.Or(err, backlog{events: p.events}.fill(p.url), ready()); err != nil {
			return program{}, err
		}
		return s.start("run", "--drain", "--listen=off")
	}}, into)
	if err != nil {
		return err
	}
	last := len(into.rate) - 1
	into.rate[last] = float64(p.events) / into.lifetime[last]
	return testbed.Exec(p.url, "DO $$ BEGIN ASSERT NOT EXISTS (SELECT FROM outbox WHERE "+pending+"), 'rows are still pending'; END $$")
}

func (r *rig) progressModes() error {
	url, err := r.newBacklog(backlog{events: r.events})
	if err != nil {
		return err
	}
	cursor, err := r.compare(r.draining("progress: cursor", sourceAt(polling, url), r.events))
	if err != nil {
		return err
	}
	for _, progress := range []string{"delete", "mark"} {
		table, err := r.newPlainTable(progress)
		var measured samples
		for run := 0; run < r.runs && err == nil; run++ {
			err = table.drain(func() error { return nil }, &measured)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", progress, err)
		}
		measured.print()
		ratio, peak := measured.rate.median()/cursor[0].rate.median(), measured.peakMiB.median()
		r.target(ratio >= progressTarget, "%s has %.0f%% of the cursor's rate (at least %.0f%%)", progress, 100*ratio, 100*progressTarget)
		r.target(peak <= memoryTarget, "%s peaks at %.0f MiB (at most %d)", progress, peak, memoryTarget)
		if err := table.underAnOldSnapshot(measured.rate.median()); err != nil {
			return fmt.Errorf("%s: %w", progress, err)
		}
	}
	return nil
}

// underAnOldSnapshot drains once more while a transaction keeps every removed row from vacuum, and then times an idle route's polls.
func (p plainTable) underAnOldSnapshot(usualRate float64) error {
	ctx := context.Background()
	old, err := pgx.Connect(ctx, p.url)
	if err != nil {
		return err
	}
	defer old.Close(ctx)
	run := func(sql string) error {
		_, err := old.Exec(ctx, sql)
		return err
	}
	var drained samples
	if err := p.drain(func() error { return run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1") }, &drained); err != nil {
		return err
	}
	held, err := p.idlePoll()
	if err := cmp.Or(err, run("COMMIT"), run("VACUUM outbox")); err != nil {
		return err
	}
	vacuumed, err := p.idlePoll()
	if err != nil {
		return err
	}
	fmt.Printf("%-6s under an old snapshot: %.0f events/s (%.0f%% of its rate); a poll past %d dead rows takes %.1f ms, and %.1f ms once they are vacuumed\n",
		p.progress, drained.rate[0], 100*drained.rate[0]/usualRate, p.events, 1000*held, 1000*vacuumed)
	return nil
}

// idlePoll is the median of some polls, in seconds, as the daemon reports them.
func (p plainTable) idlePoll() (float64, error) {
	const metric, polls = "relay_head_scan_seconds", 9
	s, err := p.newSetup(p.source(), "events: {type: stdout}")
	if err != nil {
		return 0, err
	}
	d, err := s.daemon()
	if err != nil {
		return 0, err
	}
	defer d.stop()
	var times []float64
	for deadline := time.Now().Add(testkit.Patience); len(times) < polls; time.Sleep(20 * time.Millisecond) {
		if took := d.metric(metric); took > 0 && !slices.Contains(times, took) {
			times = append(times, took)
		} else if time.Now().After(deadline) {
			return 0, fmt.Errorf("saw only %d polls\n%s", len(times), d.Log())
		}
	}
	slices.Sort(times)
	return times[polls/2], nil
}
