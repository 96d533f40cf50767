// Package tablequeue polls a table that has no txid, by deleting or marking each
// row once its event is settled. What is left is what has yet to be sent.
//
// Every listing starts at the head of the table and uses one snapshot. So a late
// commit is in the next one, and no row is listed without the earlier rows of
// its aggregate. The rows that the route already has are passed over in memory,
// which takes no lock.
//
// A row is removed only once its mark is in a stored checkpoint, and the mark
// stays there until the removal has committed. Whenever the process dies, a row
// is thus unsettled, or known to be settled, or gone.
package tablequeue

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// Progress is how a settled row is removed from those that are pending.
type Progress string

// Values of the key "progress".
const (
	Delete Progress = "delete"
	Mark   Progress = "mark"
)

// Source reads a table whose rows are deleted or marked once they are sent.
type Source struct {
	// Registry finds what a route left behind when it read the WAL.
	slot.Registry
	Table    outbox.Spec
	Progress Progress
	// Pending and Processed are the values of the marked column, unless its type implies them.
	Pending, Processed string
	// Retention is the age at which marked rows are deleted, or zero.
	Retention time.Duration
	Interval  time.Duration
	Limits    outbox.Limits
}

// ConsumedBy names the setting by which the source uses its events up.
func (s *Source) ConsumedBy() string { return "progress: " + string(s.Progress) }

// withShape runs work on a connection that lasts no longer than the call.
func (s *Source) withShape(ctx context.Context, work func(*pgdb.DB, *shape) error) error {
	db := pgdb.New(s.Connection)
	defer db.Close()
	table, err := s.inspect(ctx, db)
	if err != nil {
		return err
	}
	return work(db, table)
}

// Locate implements relay.Source. A reader gives every pending row wherever it starts, so latest is of use only as an end.
func (s *Source) Locate(ctx context.Context, point relay.Point) (relay.Position, error) {
	if point != relay.Earliest && point != relay.Latest {
		return "", fmt.Errorf("a table with `%s` has no point %q, since it has no history; use earliest", s.ConsumedBy(), point)
	}
	at := position{Kind: positionKind, Version: positionVersion}
	err := s.withShape(ctx, func(db *pgdb.DB, table *shape) error {
		if at.Origin, at.Progress, at.Order = table.Origin, table.progress, table.order.Name; point == relay.Earliest {
			return nil
		}
		return db.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "SELECT pg_current_snapshot()::text").Scan(&at.Listed)
		})
	})
	if err != nil {
		return "", err
	}
	return at.encode(), nil
}

// Begin is part of the adapter's features, so as to refuse a point that would skip rows.
func (s *Source) Begin(ctx context.Context, _ string, point relay.Point) (relay.Position, error) {
	if point == relay.Latest {
		return "", relay.Misconfigured.Wrap(fmt.Errorf("with `%s` every pending row is sent; %s the rows that are to be skipped yourself, and use earliest", s.ConsumedBy(), s.Progress))
	}
	return s.Locate(ctx, point)
}

// Reached implements relay.Source.
func (s *Source) Reached(at, end relay.Position) bool {
	current, err := parsePosition(at)
	wanted, endErr := parsePosition(end)
	return err == nil && endErr == nil && current.reached(wanted)
}

// SetupSQL creates the outbox and the schema "relay", and records the outbox's columns. It is safe to repeat.
func (s *Source) SetupSQL([]string) string {
	return s.schemaSQL() + s.Table.RecordColumnsSQL()
}

func (s *Source) schemaSQL() string {
	var further []string
	if name := s.Table.Name.SQL(); s.Progress == Mark {
		further = []string{"ALTER TABLE " + name + " ADD processed_at timestamptz;", "CREATE INDEX ON " + name + " (seq) WHERE processed_at IS NULL;"}
	}
	return s.Table.SetupSQL(further...)
}

// Setup does what SetupSQL does and claims the table for the route. It returns advice for the operator.
func (s *Source) Setup(ctx context.Context, routes []string) (advice []string, err error) {
	if err := pgdb.Migrate(ctx, s.Connection, s.schemaSQL()); err != nil {
		return nil, err
	}
	err = s.withShape(ctx, func(db *pgdb.DB, table *shape) error {
		if advice, err = s.rehearse(ctx, db, table); err != nil {
			return err
		}
		if unsent := table.unsent(); s.Progress == Delete && unsent != "" {
			advice = append(advice, fmt.Sprintf("relay sends and deletes every row of table %s without regard to its columns %s; to send them along, list them in columns.extra_headers", table.Name, unsent))
		}
		if err := s.claim(ctx, db, table, routes, true); err != nil {
			return err
		}
		return s.Table.PrepareForCursor(ctx, db, s.Timeout)
	})
	return advice, err
}

// Hold claims the table for the route.
func (s *Source) Hold(ctx context.Context, routes []string) error {
	return s.withShape(ctx, func(db *pgdb.DB, table *shape) error { return s.claim(ctx, db, table, routes, false) })
}

// claim registers a route unless the table has another, in any config. The refused one leaves no trace.
func (s *Source) claim(ctx context.Context, db *pgdb.DB, table *shape, routes []string, init bool) error {
	err := db.Prepare(ctx, s.Timeout)
	for _, route := range routes {
		if err != nil {
			break
		}
		var rival *string
		err = db.Transact(ctx, s.Timeout, func(batch *pgx.Batch) {
			outbox.Registration{Init: init, Alone: true}.Queue(batch, table.Table, []string{route})
			batch.Queue("SELECT "+outbox.RivalSQL("$1", "$2", "$3"), table.Name, table.Origin, route).QueryRow(func(row pgx.Row) error { return row.Scan(&rival) })
		})
		err = errors.Join(err, s.refuseRival(table, rival))
	}
	return err
}

func (s *Source) refuseRival(table *shape, rival *string) error {
	if rival == nil {
		return nil
	}
	return table.Refuse(fmt.Sprintf("is also read by route %[1]s, but with `%[2]s` it can serve only one; "+
		"use `progress: cursor` or type postgres-wal for both, or, if no config lists that route any longer, see what `relay teardown %[1]s` would drop", *rival, s.ConsumedBy()))
}

// Teardown releases what is kept for a route, and reports whether there was any.
func (s *Source) Teardown(ctx context.Context, route string) (bool, error) {
	dropped, err := s.Registry.Teardown(ctx, route)
	if err != nil {
		return false, err
	}
	held, err := (&outbox.Retention{Connection: s.Connection, Timeout: s.Timeout}).Release(ctx, route)
	return held || dropped, err
}

// OutboxColumns is outbox.Retention's.
func (s *Source) OutboxColumns(ctx context.Context) (relay.OutboxColumns, error) {
	return (&outbox.Retention{Connection: s.Connection, Table: s.Table, Timeout: s.Limits.Timeout}).OutboxColumns(ctx)
}
