// Package pgstore keeps a route's checkpoint and lease in the table relay.routes, and its parked events in relay.parked.
package pgstore

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state"
)

const (
	timeout = 5 * time.Second
	// extenderIdle is how long the second connection stays open after its last use.
	extenderIdle = 3 * time.Second
)

type store struct {
	db    *pgdb.DB
	route string
	// prepared is set once the schema has been checked. Any error clears it, since the next connection may reach another database.
	prepared bool
	// writes numbers the renewals, so that one which timed out cannot be applied after a later one.
	writes int64

	// extender is Extend's connection, and closeExtender closes it once it is idle.
	extender      *pgdb.DB
	closeExtender *time.Timer
}

var _ relay.Store = (*store)(nil)

// New returns a route's store. It does not connect.
func New(config *pgdb.Config, route string) relay.Store {
	return &store{db: pgdb.New(config), extender: pgdb.New(config), route: route}
}

// Share implements state.Sharer.
func (s *store) Share(key string) relay.Store {
	return &store{db: s.db, extender: s.extender, route: key}
}

// use runs work on the main connection, once the schema has been checked.
func (s *store) use(ctx context.Context, work func() error) error {
	if !s.prepared {
		if err := s.db.Prepare(ctx, timeout); err != nil {
			return err
		}
	}
	err := work()
	s.prepared = err == nil
	return err
}

func (s *store) transact(ctx context.Context, queue func(*pgx.Batch)) error {
	return s.use(ctx, func() error { return s.db.Transact(ctx, timeout, queue) })
}

func (s *store) exec(ctx context.Context, sql string, arguments ...any) error {
	return s.transact(ctx, func(batch *pgx.Batch) { batch.Queue(sql, arguments...) })
}

// scanOptional scans a statement's row if it has one, and otherwise leaves the targets alone.
func scanOptional(into ...any) func(pgx.Row) error {
	return func(row pgx.Row) error {
		if err := row.Scan(into...); !errors.Is(err, pgx.ErrNoRows) {
			return err
		}
		return nil
	}
}

// liveHolder is an expression on relay.routes. It is the lease's holder, or ” if the lease has expired.
const liveHolder = `coalesce(CASE WHEN expires_at > clock_timestamp() THEN holder END, '')`

// recordChange records whether a statement changed a row.
func recordChange(changed *bool) func(pgconn.CommandTag) error {
	return func(tag pgconn.CommandTag) error {
		*changed = tag.RowsAffected() > 0
		return nil
	}
}

// Acquire writes nothing while another instance leads, so a standby may call it often.
// It reads the checkpoint, which may be large, only after it has unlocked the row.
func (s *store) Acquire(ctx context.Context, holder string, ttl time.Duration) (relay.Lease, relay.RouteRecord, error) {
	var won bool
	var held relay.LeaseHeldError
	var size int
	lease := relay.Lease{Holder: holder, TTL: ttl}
	asked := time.Now()
	err := s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`INSERT INTO relay.routes (route) VALUES ($1) ON CONFLICT DO NOTHING`, s.route)
		batch.Queue(`INSERT INTO relay.boot DEFAULT VALUES ON CONFLICT DO NOTHING`)
		batch.Queue(`
			UPDATE relay.routes SET epoch = epoch + 1, writes = 0, holder = $2, expires_at = clock_timestamp() + $3::bigint * interval '1 ms'
			WHERE route = $1 AND (holder = $2 OR expires_at <= clock_timestamp())`,
			s.route, holder, ttl.Milliseconds()).Exec(recordChange(&won))
		batch.Queue(`
			SELECT epoch, `+pgdb.Boot+`, `+liveHolder+`, notes, coalesce(octet_length(settled), 0) + coalesce(octet_length(pending), 0)
			FROM relay.routes WHERE route = $1`, s.route).QueryRow(scanOptional(&lease.Epoch, &lease.Boot, &held.Holder, &held.Notes, &size))
	})
	if err != nil {
		return relay.Lease{}, relay.RouteRecord{}, err
	}
	if !won {
		return relay.Lease{}, relay.RouteRecord{}, &held
	}
	var record relay.RouteRecord
	var epoch int64
	load := func(ctx context.Context) (err error) {
		record, epoch, err = s.load(ctx, state.TransferTime(timeout, size))
		return err
	}
	if size > state.LargeCheckpoint {
		err = state.Extension{Store: s, Lease: lease, Renewed: asked}.During(ctx, load)
	} else {
		err = load(ctx)
	}
	if err == nil && epoch != lease.Epoch {
		err = relay.ErrLeaseLost
	}
	return lease, record, err
}

// inTerm is a condition on relay.routes, with the arguments of term. It refuses a term that began before the
// database last started, since its checkpoint may name transaction ids that are being issued a second time.
const inTerm = ` WHERE route = $1 AND holder = $2 AND epoch = $3 AND writes <= $4 AND $5 = ` + pgdb.Boot

func (s *store) term(lease relay.Lease, write int64) []any {
	return []any{s.route, lease.Holder, lease.Epoch, write, lease.Boot}
}

// Renew changes the parked events in a transaction of their own, which does not lock the lease's row.
func (s *store) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (notes relay.Notes, err error) {
	s.writes++
	term := s.term(lease, s.writes)
	if err := s.writeParking(ctx, write, term); err != nil {
		return nil, err
	}
	update := `UPDATE relay.routes SET writes = $4, expires_at = clock_timestamp() + $6::bigint * interval '1 ms'`
	arguments := append(slices.Clone(term), lease.TTL.Milliseconds())
	size := 0
	if c := write.Checkpoint; c != nil {
		settled := relay.EncodeMarks(c.Settled)
		update += `, position = $7::jsonb, settled = $8, generation = $9, scope = $10, gap = $11, last_parked = $12, pending = $13`
		arguments = append(arguments, string(c.Position), settled, c.Generation, c.Scope, c.Gap, c.LastParked, c.Pending)
		size = len(settled) + len(c.Pending)
	}
	err = s.use(ctx, func() error {
		return s.db.Transact(ctx, state.TransferTime(timeout, size), func(batch *pgx.Batch) {
			batch.Queue(update+inTerm+` RETURNING notes`, arguments...).QueryRow(scanOptional(&notes))
		})
	})
	if err == nil && notes == nil {
		s.prepared = false
		return nil, relay.ErrLeaseLost
	}
	return notes, err
}

// Extend is not numbered as the renewals are, since it does no harm if it is applied late.
func (s *store) Extend(ctx context.Context, lease relay.Lease) (notes relay.Notes, err error) {
	if s.closeExtender != nil {
		s.closeExtender.Stop()
	}
	const update = `UPDATE relay.routes SET expires_at = greatest(expires_at, clock_timestamp() + $6::bigint * interval '1 ms')`
	arguments := append(s.term(lease, math.MaxInt64), lease.TTL.Milliseconds())
	err = s.extender.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue(update+inTerm+` RETURNING notes`, arguments...).QueryRow(scanOptional(&notes))
	})
	s.closeExtender = time.AfterFunc(extenderIdle, s.extender.Close)
	if err == nil && notes == nil {
		return nil, relay.ErrLeaseLost
	}
	return notes, err
}

// Release does nothing if the term is already over.
func (s *store) Release(ctx context.Context, lease relay.Lease) error {
	return s.exec(ctx, `UPDATE relay.routes SET holder = NULL, expires_at = '-infinity' WHERE route = $1 AND holder = $2 AND epoch = $3`,
		s.route, lease.Holder, lease.Epoch)
}

func (s *store) Assign(ctx context.Context, term relay.Lease, holder string, ttl time.Duration) error {
	return s.exec(ctx, `
		UPDATE relay.routes SET holder = $4, expires_at = clock_timestamp() + $5::bigint * interval '1 ms'
		WHERE route = $1 AND holder = $2 AND epoch = $3`, s.route, term.Holder, term.Epoch, holder, ttl.Milliseconds())
}

// List does not check the schema's version, since `relay init` lists the routes before it migrates.
func (s *store) List(ctx context.Context, _ ...string) (entries []relay.RouteEntry, err error) {
	err = s.db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue(`
			SELECT route, coalesce(notes ->> $1::text, ''), generation, `+liveHolder+`
			FROM relay.routes WHERE strpos(route, '@') = 0 ORDER BY route COLLATE "C"`, string(relay.IdentityNote)).
			Query(func(rows pgx.Rows) (err error) {
				entries, err = pgx.CollectRows(rows, pgx.RowToStructByPos[relay.RouteEntry])
				return err
			})
	})
	if pgdb.Code(err) == pgdb.UndefinedTable {
		return nil, nil
	}
	return entries, err
}

// Load still returns the position and generation if the rest is unreadable.
func (s *store) Load(ctx context.Context) (relay.RouteRecord, error) {
	record, _, err := s.load(ctx, timeout)
	return record, err
}

func (s *store) load(ctx context.Context, timeout time.Duration) (record relay.RouteRecord, epoch int64, err error) {
	var settled []byte
	err = s.use(ctx, func() error {
		return s.db.Read(ctx, timeout, pgdb.Read{
			Query: `
				SELECT coalesce(position::text, ''), settled, generation, scope, gap, last_parked, pending, notes, epoch,
					expires_at::text, ` + liveHolder + `
				FROM relay.routes WHERE route = $1`,
			Arguments: []any{s.route},
			Visit: func(row pgx.Rows) error {
				return row.Scan(&record.Position, &settled, &record.Generation, &record.Scope, &record.Gap,
					&record.LastParked, &record.Pending, &record.Notes, &epoch, &record.Renewal, &record.Holder)
			},
		})
	})
	if err != nil {
		return relay.RouteRecord{}, 0, err
	}
	if record.Settled, err = relay.DecodeMarks(settled); err != nil {
		err = state.Unusable("stored checkpoint", err)
	}
	return record, epoch, err
}

func (s *store) Note(ctx context.Context, key relay.NoteKey, value string) error {
	return s.exec(ctx, `
		INSERT INTO relay.routes AS r (route, notes) VALUES ($1, jsonb_strip_nulls(jsonb_build_object($2::text, nullif($3::text, ''))))
		ON CONFLICT (route) DO UPDATE SET notes = (r.notes - $2::text) || excluded.notes`, s.route, string(key), value)
}

// Reset leaves the holder and expiry alone, so that no other instance starts before the holder has noticed.
func (s *store) Reset(ctx context.Context, checkpoint relay.Checkpoint) error {
	return s.exec(ctx, `
		INSERT INTO relay.routes AS r (route, position, settled, generation, scope, gap) VALUES ($1, $2::jsonb, $3, $4, $5, $6)
		ON CONFLICT (route) DO UPDATE SET position = excluded.position, settled = excluded.settled, epoch = r.epoch + 1,
			generation = greatest(r.generation, excluded.generation), scope = excluded.scope, gap = excluded.gap, pending = NULL`,
		s.route, string(checkpoint.Position), relay.EncodeMarks(checkpoint.Settled), checkpoint.Generation, checkpoint.Scope, checkpoint.Gap)
}

func (s *store) Drop(ctx context.Context) (bool, error) {
	var dropped bool
	var leader *string
	err := s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`DELETE FROM relay.routes WHERE route = $1 AND expires_at <= clock_timestamp()`, s.route).Exec(recordChange(&dropped))
		batch.Queue(`DELETE FROM relay.parked WHERE route = $1 AND NOT EXISTS (SELECT FROM relay.routes WHERE route = $1)`, s.route)
		batch.Queue(`SELECT `+liveHolder+` FROM relay.routes WHERE route = $1`, s.route).QueryRow(scanOptional(&leader))
	})
	if err == nil && leader != nil {
		return false, &relay.LeaseHeldError{Holder: *leader}
	}
	return dropped, err
}

func (s *store) Close() {
	s.db.Close()
	s.extender.Close()
	s.prepared = false
}
