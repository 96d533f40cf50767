package tablequeue

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// Reload is part of the adapter's features. The event keeps the stub's place in its aggregate.
// If the row cannot be read, the result is the stub with the reason, and the only error is the context's.
func (s *Source) Reload(ctx context.Context, stub *relay.Event) (event *relay.Event, _ error) {
	const dataException = "22"
	err := s.withShape(ctx, func(db *pgdb.DB, table *shape) (err error) {
		event, err = s.reload(ctx, db, table, stub)
		return err
	})
	switch {
	case strings.HasPrefix(pgdb.Code(err), dataException):
		// The key's type refuses a Ref that is no key.
		return outbox.WithDefect(stub, outbox.ErrForeignRef), nil
	case err != nil:
		return outbox.WithDefect(stub, outbox.Unreadable(err)), ctx.Err()
	}
	return event, nil
}

func (s *Source) reload(ctx context.Context, db *pgdb.DB, t *shape, stub *relay.Event) (*relay.Event, error) {
	if !t.IsKeyedBy(stub, t.key) {
		return outbox.WithDefect(stub, outbox.ErrForeignRef), nil
	}
	key := stub.Ref()
	if seq, known := outbox.SeqIn(key); known && strings.HasPrefix(key, outbox.ChangePrefix) {
		key = strconv.FormatInt(seq, 10)
	}
	rows, _, err := newFetcher(db, t, s.Limits, relay.ReadOptions{}).fetch(ctx, []string{key})
	switch {
	case err != nil:
		return nil, err
	case len(rows) > 0:
		return t.Replace(ctx, db, s.Limits, stub, outbox.Candidate{Event: rows[0].event, Key: t.key, Value: key, Name: t.rowName(key)})
	case key != stub.Ref():
		return outbox.WithDefect(stub, outbox.ErrForeignRef), nil
	case outbox.ReferenceOf(stub).OfAnotherTable(t.Table):
		return outbox.WithDefect(stub, t.NotInTable()), nil
	}
	return outbox.WithDefect(stub, fmt.Errorf("%s is no longer pending; drop it with `relay parked skip`", t.rowName(key))), nil
}
