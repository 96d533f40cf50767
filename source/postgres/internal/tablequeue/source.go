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
	"fmt"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/pollsetup"
	"github.com/relay/relay/source/postgres/internal/stubref"
)

// Progress is how a settled row is removed from those that are pending.
type Progress string

// Values of the key "progress".
const (
	Delete Progress = "delete"
	Mark   Progress = "mark"
)

// Source is the source "postgres-poll" with progress delete or mark.
type Source struct {
	Outbox   *outbox.Outbox
	Progress Progress
	// Pending and Processed are the values of the marked column, unless its type implies them.
	Pending, Processed string
	// Interval is the longest pause between two polls.
	Interval time.Duration
}

var (
	_ relay.Source    = (*Source)(nil)
	_ relay.Retention = (*Source)(nil)
)

// consumedBy names the setting by which the source uses its events up.
func (s *Source) consumedBy() string { return "progress: " + string(s.Progress) }

// Features implements relay.Source.
func (s *Source) Features() relay.SourceFeatures {
	steps := pollsetup.Steps{
		Outbox:              s.Outbox,
		ConsumedBy:          s.consumedBy(),
		ConnectionsPerRoute: 3, // the reader's, the remover's and the store's
		Privileges:          []string{"SELECT", "DELETE"},
		CheckTable:          s.checkTable,
		SetUpTable:          s.setUpTable,
		Diagnose:            s.diagnose,
	}
	if s.Progress == Mark {
		name := s.Outbox.Spec.Name.SQL()
		steps.Privileges = []string{"SELECT", "UPDATE"}
		steps.NewTableSQL = []string{
			"ALTER TABLE " + name + " ADD processed_at timestamptz;",
			"CREATE INDEX ON " + name + " (seq) WHERE processed_at IS NULL;",
		}
	}
	features := steps.Features()
	features.IdleWait = max(s.Interval, longestRest)
	features.Retention = s
	features.CheckReset = s.checkReset
	features.Fetch = s.fetch
	features.Search = s.search
	return features
}

// Store implements relay.Source.
func (s *Source) Store(route string) relay.Store { return s.Outbox.Store(route) }

// withQueue runs work on a connection that lasts no longer than the call.
func (s *Source) withQueue(ctx context.Context, work func(*queue) error) error {
	return s.Outbox.WithTable(ctx, func(table catalog.Table) error {
		q, err := s.newQueue(table)
		if err != nil {
			return err
		}
		return work(q)
	})
}

// checkPoint refuses all but Earliest, since a reader returns every pending row wherever it starts.
func (s *Source) checkPoint(point relay.Point) error {
	if point == relay.Earliest {
		return nil
	}
	if point == relay.Latest {
		return relay.Misconfigured.Wrap(fmt.Errorf("with `%s` every pending row is sent; "+
			"%s the rows that are to be skipped yourself, and use earliest", s.consumedBy(), s.Progress))
	}
	return fmt.Errorf("a table with `%s` has no point %q, since it has no history; use earliest", s.consumedBy(), point)
}

// Start implements relay.Source.
func (s *Source) Start(ctx context.Context, _ string, point relay.Point) (start relay.Position, err error) {
	if err := s.checkPoint(point); err != nil {
		return "", err
	}
	err = s.withQueue(ctx, func(q *queue) error {
		start = q.start().encode()
		return nil
	})
	return start, err
}

// End implements relay.Source.
func (s *Source) End(ctx context.Context) (relay.Position, error) {
	var at position
	err := s.withQueue(ctx, func(q *queue) error {
		at = q.start()
		return q.table.Session.QueryRow(ctx, "SELECT pg_current_snapshot()::text").Scan(&at.Listed)
	})
	if err != nil {
		return "", err
	}
	return at.encode(), nil
}

// Reached implements relay.Source.
func (s *Source) Reached(at, end relay.Position) bool {
	current, err := parsePosition(at)
	wanted, endErr := parsePosition(end)
	return err == nil && endErr == nil && current.reached(wanted)
}

// fetch reads a stub's row again by its key; see relay.SourceFeatures.Fetch.
// If the row cannot be read, the result is the stub with the reason, and the only error is the context's.
func (s *Source) fetch(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	var event *relay.Event
	err := s.withQueue(ctx, func(q *queue) (err error) {
		event, err = stubref.Lookup{
			Table: q.table, Key: q.key, RowName: q.rowName,
			Missing: func(row string) error {
				return fmt.Errorf("%s is no longer pending; drop it with `relay parked skip`", row)
			},
			Read: func(key string) (*relay.Event, error) {
				row, err := q.readOne(ctx, key)
				return row.event, err
			},
		}.Fetch(ctx, stub)
		return err
	})
	const dataException = "22"
	switch {
	case strings.HasPrefix(pgdb.Code(err), dataException):
		// The key's type refuses a Ref that is no key.
		return stubref.WithError(stub, stubref.ErrForeignRef), nil
	case err != nil:
		return stubref.WithError(stub, stubref.Unreadable(err)), ctx.Err()
	}
	return event, nil
}
