package wal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// Postgres fails an UPDATE or a DELETE if a publication has the table and cannot send its replica identity.
// `relay init` refuses such a table, but DDL or an upgrade can make one of a table that is published already.

var blockedTablesMetric = relay.Metric{
	Name: "relay_wal_blocked_tables", Help: "Tables and partitions on which Postgres fails updates and deletes because the route's publication has them.",
}

const (
	blockedTablesEvery  = 2 * time.Second
	blockedTablesRemind = time.Minute
	// generatedVersion is the first to publish stored generated columns, and to require that of a replica identity's.
	generatedVersion = 180000
)

// identityFaultsSQL locks no table, so that it does not wait for a migration. It therefore walks pg_inherits itself.
const identityFaultsSQL = `
	WITH RECURSIVE publication AS (SELECT oid, to_jsonb(p)->>'pubgencols' AS gencols FROM pg_publication p WHERE pubname = $1 AND (pubupdate OR pubdelete)),
	published (id) AS (
		SELECT prrelid FROM pg_publication_rel JOIN publication ON prpubid = publication.oid
		UNION SELECT inhrelid FROM published JOIN pg_inherits ON inhparent = id JOIN pg_class ON oid = inhrelid WHERE relispartition)
	SELECT c.oid::regclass::text, coalesce(quote_ident(attname), ''), coalesce(attgenerated = 'v', false), gencols IS NULL
	FROM publication, published JOIN pg_class c ON c.oid = id
	LEFT JOIN pg_index ON indrelid = id AND indisvalid AND indimmediate AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
	LEFT JOIN pg_attribute ON attrelid = id AND attgenerated <> '' AND NOT attisdropped AND (relreplident = 'f' OR attnum = ANY (indkey[0:indnkeyatts - 1]))
	WHERE relkind = 'r' AND (relreplident <> 'f' AND indrelid IS NULL OR attgenerated = 'v' OR attgenerated = 's' AND gencols IS DISTINCT FROM 's')
	ORDER BY 1, attnum`

// identityFault is a published table or partition whose replica identity Postgres cannot send.
type identityFault struct {
	// Column is a generated one in the identity, or "" if there is no identity. Both names are quoted for SQL.
	Table, Column string
	Virtual       bool
	Before18      bool
}

// blocksWrites is false for a fault that will block them only after an upgrade.
func (f identityFault) blocksWrites() bool { return f.Column == "" || !f.Before18 }

func (f identityFault) describe(publication string) string {
	blocked := fmt.Sprintf("Postgres fails the application's updates and deletes on table %s, because publication %s has it and ", f.Table, publication)
	switch {
	case f.Column == "":
		return blocked + fmt.Sprintf("it has no replica identity; give it a primary key and REPLICA IDENTITY DEFAULT, or run ALTER TABLE %s REPLICA IDENTITY FULL", f.Table)
	case f.Virtual:
		return blocked + fmt.Sprintf("cannot send the virtual column %s of its replica identity; "+
			"drop the column, make it a stored one, or give the table a primary key and run ALTER TABLE %s REPLICA IDENTITY DEFAULT", f.Column, f.Table)
	case f.Before18:
		return fmt.Sprintf("table %s has the generated column %s in its replica identity, so after an upgrade to Postgres 18 its updates and deletes fail until "+
			"publication %s is repaired; after pg_upgrade, run `relay init` before the application starts", f.Table, f.Column, publication)
	}
	return blocked + fmt.Sprintf("does not send the generated column %s of its replica identity; run `relay init` as the publication's owner", f.Column)
}

func publishGeneratedSQL(publication string) string {
	return "ALTER PUBLICATION " + publication + " SET (publish_generated_columns = stored)"
}

// publicationOfDeletes names the publication that needs a replica identity. An outbox's first publication has only inserts.
func (s *Source) publicationOfDeletes(slotName string) string {
	if s.Capture == Outbox {
		return slot.DeletesPublication(slotName)
	}
	return slotName
}

func (s *Source) identityFaults(ctx context.Context, db *pgdb.DB, publication string) (faults []identityFault, err error) {
	err = db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		rows, _ := conn.Query(ctx, identityFaultsSQL, publication) // CollectRows returns the error.
		faults, err = pgx.CollectRows(rows, pgx.RowToStructByPos[identityFault])
		return err
	})
	return slices.CompactFunc(faults, func(a, b identityFault) bool { return a.Table == b.Table && a.Virtual == b.Virtual }), err
}

// publishGenerated repairs a publication that leaves out stored generated columns, if the user owns it. An upgrade to
// Postgres 18 leaves it so. The repair is no gap: if the expected row was the one that it replaces, the new one is expected.
func (w *watcher) publishGenerated(ctx context.Context, publication string, expected *publicationRow) error {
	return w.db.Do(ctx, w.source.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		const rowSQL = "SELECT xmin::text::bigint, pubowner FROM pg_publication WHERE pubname = $1"
		rows, _ := conn.Query(ctx, rowSQL+" AND pubupdate AND pubgencols <> 's' AND pg_has_role(pubowner, 'USAGE')", publication) // CollectRows returns the error.
		before, err := pgx.CollectRows(rows, pgx.RowToStructByPos[publicationRow])
		if err != nil || len(before) == 0 {
			return err
		}
		var after publicationRow
		batch := &pgx.Batch{}
		batch.Queue(pgdb.Begin)
		batch.Queue(publishGeneratedSQL(pgx.Identifier{publication}.Sanitize()))
		batch.Queue(rowSQL, publication).QueryRow(func(row pgx.Row) error { return row.Scan(&after.Xmin, &after.Owner) })
		batch.Queue("COMMIT")
		if err := conn.SendBatch(ctx, batch).Close(); err != nil {
			return err
		}
		w.options.Log.Warn("set publish_generated_columns on the route's publication, without which Postgres 18 can fail the application's updates", "publication", publication)
		w.mutex.Lock()
		defer w.mutex.Unlock()
		if !before[0].alteredSince(*expected) {
			*expected = after
		}
		return nil
	})
}

// blockedWrites is what a watcher last found and logged.
type blockedWrites struct {
	checked, logged time.Time
	problem         string
}

// guardWrites repairs what it can of the publication, and reports the tables on which writes still fail.
// The route goes on, since halting it would not let them succeed.
func (w *watcher) guardWrites(ctx context.Context, at *plan) error {
	if w.source.Capture == Messages || w.options.Route == "" || at.Stretch != nil {
		return nil
	}
	w.blocked.checked = time.Now()
	publication := w.source.publicationOfDeletes(at.Slot)
	// An outbox's two publications must change together, which only `relay init` does.
	if w.version >= generatedVersion && w.source.Capture == Changes {
		if err := w.publishGenerated(ctx, publication, &at.PublicationRow); err != nil {
			return err
		}
	}
	faults, err := w.source.identityFaults(ctx, w.db, publication)
	if err != nil {
		return err
	}
	faults = slices.DeleteFunc(faults, func(fault identityFault) bool { return !fault.blocksWrites() })
	const mostNamed = 5
	var named []string
	for _, fault := range faults[:min(len(faults), mostNamed)] {
		named = append(named, fault.describe(publication))
	}
	tables := len(slices.CompactFunc(faults, func(a, b identityFault) bool { return a.Table == b.Table }))
	w.options.Report(blockedTablesMetric, float64(tables))
	problem := strings.Join(named, ". ")
	if problem == "" && w.blocked.problem != "" {
		w.options.Log.Info("the route's publication no longer makes updates and deletes fail")
	}
	if problem != "" && (problem != w.blocked.problem || time.Since(w.blocked.logged) > blockedTablesRemind) {
		w.blocked.logged = time.Now()
		w.options.Log.Error(problem, "tables", tables)
	}
	w.blocked.problem = problem
	return nil
}

// watchOnce is one round of the watcher's goroutine. A gap ends the watching, so writes are checked one last time.
func (w *watcher) watchOnce(ctx context.Context) error {
	err := w.checkAll(ctx)
	if errors.Is(err, relay.ErrGap) || err == nil && time.Since(w.blocked.checked) >= blockedTablesEvery {
		guardErr := w.guardWrites(ctx, &w.expected)
		return cmp.Or(w.withBlockedWrites(err), guardErr)
	}
	return err
}

// withBlockedWrites adds the last problem to the reason of a halt, because a halted route has no watcher.
func (w *watcher) withBlockedWrites(err error) error {
	if err == nil || w.blocked.problem == "" {
		return err
	}
	return fmt.Errorf("%s. The route also has this fault: %w", w.blocked.problem, err)
}
