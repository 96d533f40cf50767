package tablequeue

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

const (
	rowsPerRemoval = 5000

	lockNotAvailable, deadlockDetected, raisedException, divisionByZero = "55P03", "40P01", "P0001", "22012"
)

// sweep removes the rows that the stored checkpoint has as settled.
func (r *remover) sweep(ctx context.Context) error {
	r.sweeping.Lock()
	defer r.sweeping.Unlock()
	entries, due := r.ledger.beginSweep()
	if slices.ContainsFunc(due, func(at int) bool { return entries[at].isStub() }) {
		var err error
		if due, err = r.reviewStubs(ctx, entries, due); err != nil {
			return err
		}
	}
	for places := range slices.Chunk(due, rowsPerRemoval) {
		err := r.remove(ctx, entries, places)
		if isLocked(err) {
			err = r.removeUnlocked(ctx, entries, places)
		}
		if err != nil && !isLocked(err) {
			return err
		}
	}
	return nil
}

func isLocked(err error) bool {
	return pgdb.Code(err) == lockNotAvailable || pgdb.Code(err) == deadlockDetected
}

// removeUnlocked leaves the rows that another transaction has locked to a later sweep. SKIP LOCKED would need the right to update.
func (r *remover) removeUnlocked(ctx context.Context, entries []entry, places []int) error {
	t := r.table
	if time.Since(r.lockedWarnedAt) > time.Minute {
		r.lockedWarnedAt = time.Now()
		r.options.Log.Warn("another transaction has locked settled rows, so they stay in the table for now; is the table's old relay still running?", "table", t.Name)
	}
	keys, _ := arrays(entries, places)
	locked, err := r.keySet(ctx, fmt.Sprintf("SELECT %s::text FROM %s WHERE %s AND xmax = ANY (ARRAY(SELECT transactionid FROM pg_locks))", t.key.SQL, t.Name, t.among("$1")), keys)
	places = slices.DeleteFunc(places, func(at int) bool { return locked[entries[at].key] })
	if err != nil || len(locked) == 0 || len(places) == 0 {
		return err
	}
	return r.remove(ctx, entries, places)
}

func (r *remover) keySet(ctx context.Context, sql, argument string) (map[string]bool, error) {
	keys := map[string]bool{}
	return keys, r.db.Read(ctx, r.limits.Timeout, pgdb.Read{
		Prologue: func(batch *pgx.Batch) { batch.Queue(removalSettingsSQL) },
		Query:    sql, Arguments: []any{argument},
		Visit: func(row pgx.Rows) error {
			keys[string(row.RawValues()[0])] = true
			return nil
		},
	})
}

func arrays(entries []entry, places []int) (keys, versions string) {
	keyTexts, versionTexts := make([]string, len(places)), make([]string, len(places))
	for i, at := range places {
		xmin := entries[at].xmin()
		if keyTexts[i] = entries[at].key; i > 0 && xmin == entries[places[i-1]].xmin() {
			versionTexts[i] = versionTexts[i-1]
		} else {
			versionTexts[i] = strconv.FormatUint(xmin, 10)
		}
	}
	return outbox.Array(keyTexts), outbox.Array(versionTexts)
}

// removalSettingsSQL has a short lock_timeout, since a statement that waits keeps its other rows locked.
const removalSettingsSQL = `
	SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true), set_config('row_security', 'off', true),
		set_config('lock_timeout', '100ms', true), set_config('DateStyle', 'ISO', true), set_config('TimeZone', 'UTC', true)`

// guardedSQL counts the rows of a statement. If any is still pending, the division
// undoes the statement, so that the row keeps its xmin and is still known as settled.
var guardedSQL = `
	WITH guard AS MATERIALIZED (SELECT $3 = ` + pgdb.Boot + ` AS same, ` + outbox.RivalSQL("$1", "$6", "$2") + ` AS rival), touched AS (%s)
	SELECT same, rival, (SELECT count(*) / (count(*) FILTER (WHERE pending) = 0)::int FROM touched) FROM guard`

// remove is one transaction, of one round trip.
func (r *remover) remove(ctx context.Context, entries []entry, places []int) error {
	t := r.table
	keys, versions := arrays(entries, places)
	// The CASE leaves the planner only the key's index, and a hash of the versions.
	asRead := "SELECT * FROM unnest($4::" + t.key.Type + "[], $5::text[])"
	theirs := fmt.Sprintf("%s AND CASE WHEN (%s, xmin::text) IN (%s) THEN true END", t.among("$4"), t.key.SQL, asRead)
	var sameBoot bool
	var rival *string
	var touched int
	run := func(statement string) error {
		return r.db.Transact(ctx, r.limits.Timeout, func(batch *pgx.Batch) {
			batch.Queue(removalSettingsSQL)
			batch.Queue(fmt.Sprintf(guardedSQL, statement), t.Name, r.options.Route, r.boot, keys, versions, t.Origin).
				QueryRow(func(row pgx.Row) error { return row.Scan(&sameBoot, &rival, &touched) })
		})
	}
	stays := "false"
	if r.source.Progress == Mark {
		stays = t.pending
	}
	err := run(fmt.Sprintf("%s WHERE %s AND (SELECT same AND rival IS NULL FROM guard) RETURNING %s AS pending", t.removal, theirs, stays))
	if err == nil {
		r.options.Report(removedMetric, float64(touched))
	}
	if err == nil && touched < len(places) && sameBoot && rival == nil {
		r.rewritten.Store(true)
		// The others have gone or were rewritten, unless a trigger spared them.
		err = run(fmt.Sprintf("SELECT true AS pending FROM %s WHERE %s", t.Name, theirs))
	}
	switch code := pgdb.Code(err); {
	case code == divisionByZero:
		return t.Refuse(fmt.Sprintf("keeps rows pending although relay was to %s them, so they would be sent for ever; change the trigger that does that, or the source's progress", r.source.Progress))
	case strings.HasPrefix(code, "23") || code == raisedException:
		return t.Refuse(fmt.Sprintf("does not let relay %s a settled row: %v; change that constraint or trigger, or the source's progress", r.source.Progress, err))
	case err != nil:
		return fmt.Errorf("cannot %s settled rows: %w", r.source.Progress, err)
	case !sameBoot:
		return outbox.ErrChanged
	case rival != nil:
		return r.source.refuseRival(t, rival)
	}
	r.ledger.strike(places)
	return nil
}
