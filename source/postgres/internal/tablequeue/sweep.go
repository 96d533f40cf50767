package tablequeue

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/retention"
)

const (
	rowsPerRemoval = 5000

	lockNotAvailable = "55P03"
	deadlockDetected = "40P01"
	raisedException  = "P0001"
	divisionByZero   = "22012"
)

// sweep removes the rows that the stored checkpoint has as settled.
func (r *remover) sweep(ctx context.Context) error {
	r.sweeping.Lock()
	defer r.sweeping.Unlock()
	entries, due, parked := r.reader.ledger.beginSweep()
	if slices.ContainsFunc(due, func(at int) bool { return entries[at].isStub() }) {
		var err error
		if due, err = r.reviewStubs(ctx, entries, due, byRef(parked)); err != nil {
			return err
		}
	}
	for indexes := range slices.Chunk(due, rowsPerRemoval) {
		err := r.remove(ctx, entries, indexes)
		if isLocked(err) {
			err = r.removeUnlocked(ctx, entries, indexes)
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

// removeUnlocked leaves the rows that another transaction has locked to a later sweep.
// SKIP LOCKED would need the privilege to update.
func (r *remover) removeUnlocked(ctx context.Context, entries []entry, indexes []int) error {
	q := r.queue
	r.lockWarning.Do(func() {
		r.reader.options.Log.Warn("another transaction has locked settled rows, so they stay in the table for now; "+
			"is the table's old relay still running?", "table", q.table.Name)
	})
	keys, _ := arrays(entries, indexes)
	locked, err := r.keySet(ctx, fmt.Sprintf("SELECT %s::text FROM %s WHERE %s AND xmax = ANY (ARRAY(SELECT transactionid FROM pg_locks))",
		q.key.SQL, q.table.Name, q.among("$1")), keys)
	indexes = slices.DeleteFunc(indexes, func(at int) bool { return locked[entries[at].key] })
	if err != nil || len(locked) == 0 || len(indexes) == 0 {
		return err
	}
	return r.remove(ctx, entries, indexes)
}

func (r *remover) keySet(ctx context.Context, sql, argument string) (map[string]bool, error) {
	keys := map[string]bool{}
	session := r.queue.table.Session
	return keys, session.DB.Read(ctx, session.Timeout, pgdb.Read{
		Prologue: func(batch *pgx.Batch) { batch.Queue(pgquery.ForRemoving) },
		Query:    sql, Arguments: []any{argument},
		Visit: func(row pgx.Rows) error {
			keys[string(row.RawValues()[0])] = true
			return nil
		},
	})
}

func arrays(entries []entry, indexes []int) (keys, versions string) {
	keyTexts, versionTexts := make([]string, len(indexes)), make([]string, len(indexes))
	for i, at := range indexes {
		xmin := entries[at].xmin()
		keyTexts[i] = entries[at].key
		if i > 0 && xmin == entries[indexes[i-1]].xmin() {
			versionTexts[i] = versionTexts[i-1]
		} else {
			versionTexts[i] = strconv.FormatUint(xmin, 10)
		}
	}
	return pgquery.Array(keyTexts), pgquery.Array(versionTexts)
}

// guardedSQL counts the rows of a statement. If any is still pending, the division
// undoes the statement, so that the row keeps its xmin and is still known as settled.
var guardedSQL = `
	WITH guard AS MATERIALIZED (SELECT $3 = ` + pgdb.Boot + ` AS same, ` + retention.OtherHolderSQL("$1", "$6", "$2") + ` AS other),
		touched AS (%s)
	SELECT same, other, (SELECT count(*) / (count(*) FILTER (WHERE pending) = 0)::int FROM touched) FROM guard`

// remove is one transaction, of one round trip.
func (r *remover) remove(ctx context.Context, entries []entry, indexes []int) error {
	q := r.queue
	options := r.reader.options
	keys, versions := arrays(entries, indexes)
	// The CASE leaves the planner only the key's index, and a hash of the versions.
	asRead := "SELECT * FROM unnest($4::" + q.key.Type + "[], $5::text[])"
	theirs := fmt.Sprintf("%s AND CASE WHEN (%s, xmin::text) IN (%s) THEN true END", q.among("$4"), q.key.SQL, asRead)
	var sameBoot bool
	var other *string
	var touched int
	run := func(statement string) error {
		return q.table.Session.QueryRowWith(ctx, pgquery.ForRemoving, fmt.Sprintf(guardedSQL, statement),
			q.table.Name, options.Route, r.boot, keys, versions, q.table.Origin).Scan(&sameBoot, &other, &touched)
	}
	stays := "false"
	if q.source.Progress == Mark {
		stays = q.pending
	}
	err := run(fmt.Sprintf("%s WHERE %s AND (SELECT same AND other IS NULL FROM guard) RETURNING %s AS pending",
		q.removal, theirs, stays))
	if err == nil {
		options.Report(removedMetric, float64(touched))
	}
	if err == nil && touched < len(indexes) && sameBoot && other == nil {
		r.reader.rewritten.Store(true)
		// The others have gone or were rewritten, unless a trigger spared them.
		err = run(fmt.Sprintf("SELECT true AS pending FROM %s WHERE %s", q.table.Name, theirs))
	}
	switch code := pgdb.Code(err); {
	case code == divisionByZero:
		return q.table.Refuse(fmt.Sprintf("keeps rows pending although relay was to %s them, so they would be sent for ever; "+
			"change the trigger that does that, or the source's progress", q.source.Progress))
	case strings.HasPrefix(code, "23") || code == raisedException:
		return q.table.Refuse(fmt.Sprintf("does not let relay %s a settled row: %v; "+
			"change that constraint or trigger, or the source's progress", q.source.Progress, err))
	case err != nil:
		return fmt.Errorf("cannot %s settled rows: %w", q.source.Progress, err)
	case !sameBoot:
		return pgquery.ErrChanged
	case other != nil:
		return q.refuseOtherHolder(other)
	}
	r.reader.ledger.forget(indexes)
	return nil
}
