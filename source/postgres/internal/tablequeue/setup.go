package tablequeue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/checkup"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/provision"
	"github.com/relay/relay/source/postgres/internal/retention"
)

func (s *Source) checkTable(ctx context.Context, table catalog.Table, hasState bool, routes []string) error {
	q, err := s.newQueue(table)
	// The queries below need the schema "relay". Without it, setUpTable runs them once the schema exists.
	if err != nil || !hasState {
		return err
	}
	if _, err := q.explain(ctx); err != nil {
		return err
	}
	for _, route := range routes {
		if err := q.checkOnlyHolder(ctx, route); err != nil {
			return err
		}
	}
	return nil
}

func (s *Source) setUpTable(ctx context.Context, table catalog.Table, routes []string) (advice []string, err error) {
	q, err := s.newQueue(table)
	if err != nil {
		return nil, err
	}
	if advice, err = q.explain(ctx); err != nil {
		return advice, err
	}
	if unsent := q.unsent(); s.Progress == Delete && unsent != "" {
		advice = append(advice, fmt.Sprintf("relay sends and deletes every row of table %s without regard to its columns %s; "+
			"to send them along, list them in columns.extra_headers", table.Name, unsent))
	}
	if err := q.claim(ctx, routes, true); err != nil {
		return advice, err
	}
	return advice, provision.PrepareForCursor(ctx, table.Session, s.Outbox.Spec)
}

func (s *Source) diagnose(ctx context.Context, c *checkup.Checkup, table catalog.Table, routes []string) {
	q, err := s.newQueue(table)
	usable := !c.Report.Failed("table", err)
	if usable {
		c.Report.Pass("table", "%s has the columns that `%s` needs", table.Name, s.consumedBy())
	}
	needed := []checkup.Privilege{{Name: "SELECT", Purpose: "polling"}}
	if s.Progress == Mark {
		needed = append(needed, checkup.Privilege{Name: "UPDATE", Purpose: s.consumedBy()})
	}
	if s.Progress == Delete {
		needed = append(needed, checkup.Privilege{Name: "DELETE", Purpose: s.consumedBy()})
	} else if s.Outbox.Retention > 0 {
		needed = append(needed, checkup.Privilege{Name: "DELETE", Purpose: "retention"})
	}
	c.Privileges(ctx, table.Name, needed...)
	c.Outbox(ctx, table.Name)
	if !c.Prepared || !usable {
		return
	}
	if advice, err := q.explain(ctx); !c.Report.Failed("polling", err) {
		c.Report.Advise("polling", advice, "every poll can use an index, and reads in the order of writing")
	}
	for _, route := range routes {
		c.Report.Failed("table", q.checkOnlyHolder(ctx, route))
	}
}

// Hold implements relay.Retention. It claims the table for the route.
func (s *Source) Hold(ctx context.Context, routes []string) error {
	return s.withQueue(ctx, func(q *queue) error { return q.claim(ctx, routes, false) })
}

// otherHolderSQL takes a table's Name and Origin, and a route.
var otherHolderSQL = "SELECT " + retention.OtherHolderSQL("$1", "$2", "$3")

// claim registers each route unless the table has another, in any config. A refused route leaves no trace.
func (q *queue) claim(ctx context.Context, routes []string, init bool) error {
	session := q.table.Session
	if err := session.DB.Prepare(ctx, session.Timeout); err != nil {
		return err
	}
	for _, route := range routes {
		var other *string
		err := session.Transact(ctx, func(batch *pgx.Batch) {
			retention.Registration{Init: init, Alone: true}.Queue(batch, q.table, []string{route})
			batch.Queue(otherHolderSQL, q.table.Name, q.table.Origin, route).QueryRow(pgquery.Into(&other))
		})
		if err := errors.Join(err, q.refuseOtherHolder(other)); err != nil {
			return err
		}
	}
	return nil
}

// checkOnlyHolder returns the error that claim would, and changes nothing.
func (q *queue) checkOnlyHolder(ctx context.Context, route string) error {
	var other *string
	if err := q.table.Session.QueryRow(ctx, otherHolderSQL, q.table.Name, q.table.Origin, route).Scan(&other); err != nil {
		return err
	}
	return q.refuseOtherHolder(other)
}

func (q *queue) refuseOtherHolder(other *string) error {
	if other == nil {
		return nil
	}
	return q.table.Refuse(fmt.Sprintf("is also read by route %[1]s, but with `%[2]s` it can serve only one; "+
		"use `progress: cursor` or type postgres-wal for both, "+
		"or, if no config lists that route any longer, see what `relay teardown %[1]s` would drop", *other, q.source.consumedBy()))
}

// explain has Postgres plan the statements, so that a missing privilege shows before any event is sent. It returns advice.
func (q *queue) explain(ctx context.Context) (advice []string, err error) {
	querier := q.newQuerier()
	slow := false
	err = querier.Run(ctx, pgquery.Query{SQL: "EXPLAIN " + q.removal + " WHERE false"}, nil)
	if err == nil {
		// On a small table the planner sorts even where it need not, so it is told not to.
		querier.Unsorted = true
		err = querier.Run(ctx, pgquery.Query{SQL: "EXPLAIN (COSTS OFF) " + q.headSQL("1")}, func(values [][]byte) {
			step := strings.TrimLeft(string(values[0]), " ->")
			slow = slow || step == "Sort" || strings.HasPrefix(step, "Filter:")
		})
	}
	if code := pgdb.Code(err); strings.HasPrefix(code, "22") || code == "428C9" {
		return nil, relay.Misconfigured.Wrap(fmt.Errorf("table %s cannot be marked: %w; correct columns.processed_at or mark",
			q.table.Name, err))
	}
	advice = slices.Clone(q.table.Advice)
	if slow {
		index := "(" + q.sorting(func(c catalog.Column) string { return c.SQL }) + ")"
		if q.source.Progress == Mark {
			index += " WHERE " + q.pending
		}
		advice = append(advice, fmt.Sprintf("table %s has no index of its pending rows in order, so every poll reads all of it; %s",
			q.table.Name, q.table.AddIndexAdvice(index)))
	}
	if order := q.table.OrderAdvice(q.order); order != "" {
		advice = append(advice, order)
	}
	return advice, err
}
