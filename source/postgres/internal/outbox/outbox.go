// Package outbox has the features that every source of an outbox table offers, however it reads the table: holds and
// pruning, history, and the fetching and redacting of parked events.
package outbox

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state/pgstore"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/retention"
	"github.com/relay/relay/source/postgres/internal/tablehistory"
)

// Outbox is a table as the config gives it. Its methods may be called concurrently, and each makes its own connection.
type Outbox struct {
	Connection *pgdb.Config
	Spec       catalog.Spec
	Limits     outboxrow.Limits
	// Retention is the age at which delivered rows are deleted, or zero if they are kept.
	Retention time.Duration
}

// NewSession does not connect yet. The caller closes its DB.
func (o *Outbox) NewSession() pgquery.Session {
	return pgquery.Session{DB: pgdb.New(o.Connection), Timeout: o.Limits.Timeout}
}

// Describe finds the table on a session.
func (o *Outbox) Describe(ctx context.Context, session pgquery.Session) (catalog.Table, error) {
	return catalog.Describe(ctx, session.DB, o.Spec, session.Timeout)
}

// WithTable describes the table and runs work, on a connection that lasts no longer than the call.
func (o *Outbox) WithTable(ctx context.Context, work func(catalog.Table) error) error {
	session := o.NewSession()
	defer session.DB.Close()
	table, err := o.Describe(ctx, session)
	if err != nil {
		return err
	}
	return work(table)
}

// WithCursorTable is WithTable for work that needs a table on which a cursor is safe.
func (o *Outbox) WithCursorTable(ctx context.Context, work func(catalog.Table) error) error {
	return o.WithTable(ctx, func(table catalog.Table) error {
		if err := table.CheckCursor(false); err != nil {
			return err
		}
		return work(table)
	})
}

// Store returns a route's store. It must be in the outbox's database; see package statesql.
func (o *Outbox) Store(route string) relay.Store { return pgstore.New(o.Connection, route) }

// Register adds the routes' holds on the table.
func (o *Outbox) Register(ctx context.Context, how retention.Registration, routes []string) error {
	return o.WithTable(ctx, func(table catalog.Table) error { return how.Register(ctx, table, routes) })
}

// Release ends all of a route's holds, or the one hold that has the name. It reports whether there was any.
func (o *Outbox) Release(ctx context.Context, route string) (bool, error) {
	session := o.NewSession()
	defer session.DB.Close()
	return retention.Release(ctx, session, route)
}

// CheckAge returns an error if rows are to be pruned and the table does not say how old they are.
func (o *Outbox) CheckAge(table catalog.Table) error {
	if o.Retention == 0 {
		return nil
	}
	return table.RefuseAll(table.AgeProblem())
}

// Pruner is that of relay.Retention, for routes whose checkpoints have a snapshot.
func (o *Outbox) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	pruner := &retention.Pruner{Age: o.Retention}
	return o.Retention, func(ctx context.Context) (deleted int64, holder string, err error) {
		err = o.WithCursorTable(ctx, func(table catalog.Table) (err error) {
			if err := o.CheckAge(table); err != nil {
				return err
			}
			deleted, holder, err = pruner.Prune(ctx, table)
			return err
		})
		return deleted, holder, err
	}
}

// OpenHistory first registers the holder, if there is one. The caller closes the result.
func (o *Outbox) OpenHistory(ctx context.Context, holder string) (history *tablehistory.History, err error) {
	session := o.NewSession()
	table, err := o.Describe(ctx, session)
	if err == nil {
		history, err = tablehistory.Open(ctx, table, holder)
	}
	if err != nil {
		session.DB.Close()
		return nil, err
	}
	return history, nil
}

// ReadRange opens a position for which tablehistory.Progress reports true.
func (o *Outbox) ReadRange(ctx context.Context, phase relay.Phase, options relay.ReadOptions) (relay.Reader, error) {
	history, err := o.OpenHistory(ctx, options.Route)
	if err != nil {
		return nil, err
	}
	reader, err := history.Read(ctx, o.Limits, phase, options)
	if err != nil {
		history.Close()
	}
	return reader, err
}

// TableShape is what the outbox's columns say of its events.
func (o *Outbox) TableShape(ctx context.Context) (shape relay.Shape, err error) {
	err = o.WithTable(ctx, func(table catalog.Table) error {
		shape = table.Layout.Shape(table.Name)
		return nil
	})
	return shape, err
}

// Columns describes the columns whose types show in what Debezium's JSON converters write.
func (o *Outbox) Columns(ctx context.Context) (columns relay.OutboxColumns, err error) {
	err = o.WithTable(ctx, func(table catalog.Table) error {
		columns = format.UsualColumns
		if key := table.Column(outboxrow.AggregateID); key.Name != "" {
			columns.Key = relay.OutboxColumn{Type: key.Type, Nullable: !key.NotNull}
		}
		if payload := table.Column(outboxrow.Payload); payload.Name != "" {
			columns.Payload = relay.OutboxColumn{Type: payload.Type, Nullable: !payload.NotNull}
		}
		return nil
	})
	return columns, err
}
