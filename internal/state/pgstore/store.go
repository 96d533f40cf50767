// Package pgstore keeps a route's checkpoint and lease in the table relay.routes, and its parked events in relay.parked.
package pgstore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/state"
)

const timeout = 5 * time.Second

type store struct {
	db    *pgdb.DB
	route string
	// prepared is cleared whenever the database may have changed.
	prepared bool
	// writes numbers the renewals, so that one which was given up on cannot land after a later one.
	writes int64
}

// Factory returns a function that makes a route's store. Neither connects.
func Factory(url string) (func(route string) state.Store, error) {
	config, err := pgdb.ParseURL(url)
	if err != nil {
		return nil, err
	}
	return func(route string) state.Store { return &store{db: pgdb.New(config), route: route} }, nil
}

func (s *store) transact(ctx context.Context, queue func(*pgx.Batch)) error {
	if !s.prepared {
		if err := s.db.Prepare(ctx, timeout); err != nil {
			return err
		}
	}
	err := s.db.Transact(ctx, timeout, queue)
	s.prepared = err == nil
	return err
}

// record is a row of relay.routes.
type record struct {
	state.Record
	settled []byte
	epoch   int64
	boot    string
}

func (s *store) queueRead(batch *pgx.Batch, into *record) {
	batch.Queue(`
		SELECT coalesce(position::text, ''), settled, generation, scope, gap, last_parked, pending, notes, epoch, expires_at::text,
			coalesce(CASE WHEN expires_at > clock_timestamp() THEN holder END, ''), `+pgdb.Boot+`
		FROM relay.routes WHERE route = $1`, s.route).
		QueryRow(func(row pgx.Row) error {
			err := row.Scan(&into.Position, &into.settled, &into.Generation, &into.Scope, &into.Gap, &into.LastParked, &into.Pending,
				&into.Notes, &into.epoch, &into.Renewal, &into.Holder, &into.boot)
			if errors.Is(err, pgx.ErrNoRows) {
				return nil
			}
			return err
		})
}

func (r record) decode() (state.Record, error) {
	var err error
	if r.Settled, err = state.DecodeMarks(r.settled); err != nil {
		err = relay.Misconfigured.Wrap(fmt.Errorf("cannot use the stored checkpoint: %w; upgrade relay, or see what `relay checkpoint reset ROUTE --to earliest` would send again", err))
	}
	return r.Record, err
}

// noteChange records whether a statement changed a row.
func noteChange(changed *bool) func(pgconn.CommandTag) error {
	return func(tag pgconn.CommandTag) error {
		*changed = tag.RowsAffected() > 0
		return nil
	}
}

// Acquire writes nothing while another instance leads, so a standby may call it often.
func (s *store) Acquire(ctx context.Context, holder string, ttl time.Duration) (state.Lease, state.Record, error) {
	var won bool
	var stored record
	err := s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`INSERT INTO relay.routes (route) VALUES ($1) ON CONFLICT DO NOTHING`, s.route)
		batch.Queue(`INSERT INTO relay.boot DEFAULT VALUES ON CONFLICT DO NOTHING`)
		batch.Queue(`
			UPDATE relay.routes SET epoch = epoch + 1, writes = 0, holder = $2, expires_at = clock_timestamp() + $3::bigint * interval '1 ms'
			WHERE route = $1 AND (holder = $2 OR expires_at <= clock_timestamp())`,
			s.route, holder, ttl.Milliseconds()).Exec(noteChange(&won))
		s.queueRead(batch, &stored)
	})
	if err != nil {
		return state.Lease{}, state.Record{}, err
	}
	if !won {
		return state.Lease{}, state.Record{}, &state.HeldError{Holder: stored.Holder, Notes: stored.Notes}
	}
	decoded, err := stored.decode()
	return state.Lease{Holder: holder, Epoch: stored.epoch, TTL: ttl, Boot: stored.boot}, decoded, err
}

// Renew refuses a term that began before the database last started, since its
// checkpoint may name transaction ids that are being issued a second time.
func (s *store) Renew(ctx context.Context, lease state.Lease, write state.Write) (notes state.Notes, err error) {
	const inTerm = ` WHERE route = $1 AND holder = $2 AND epoch = $3 AND writes <= $4 AND $5 = ` + pgdb.Boot
	update := `UPDATE relay.routes SET writes = $4, expires_at = clock_timestamp() + $6::bigint * interval '1 ms'`
	s.writes++
	term := []any{s.route, lease.Holder, lease.Epoch, s.writes, lease.Boot}
	arguments := append(slices.Clone(term), lease.TTL.Milliseconds())
	if c := write.Checkpoint; c != nil {
		update += `, position = $7::jsonb, settled = $8, generation = $9, scope = $10, gap = $11, last_parked = $12, pending = $13`
		arguments = append(arguments, string(c.Position), state.EncodeMarks(c.Settled), c.Generation, c.Scope, c.Gap, c.LastParked, c.Pending)
	}
	err = s.transact(ctx, func(batch *pgx.Batch) {
		// This locks the row, so the term cannot end before the rest is done.
		batch.Queue(update+inTerm+` RETURNING notes`, arguments...).QueryRow(func(row pgx.Row) error {
			if err := row.Scan(&notes); !errors.Is(err, pgx.ErrNoRows) {
				return err
			}
			return nil
		})
		queueParking(batch, write, `EXISTS (SELECT FROM relay.routes`+inTerm+`)`, term)
	})
	if err == nil && notes == nil {
		s.prepared = false
		return nil, state.ErrLeaseLost
	}
	return notes, err
}

// Release does nothing if the term is already over.
func (s *store) Release(ctx context.Context, lease state.Lease) error {
	return s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`UPDATE relay.routes SET holder = NULL, expires_at = '-infinity' WHERE route = $1 AND holder = $2 AND epoch = $3`,
			s.route, lease.Holder, lease.Epoch)
	})
}

func (s *store) Assign(ctx context.Context, term state.Lease, holder string, ttl time.Duration) error {
	return s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`UPDATE relay.routes SET holder = $4, expires_at = clock_timestamp() + $5::bigint * interval '1 ms' WHERE route = $1 AND holder = $2 AND epoch = $3`,
			s.route, term.Holder, term.Epoch, holder, ttl.Milliseconds())
	})
}

// List does not check the schema's version, since `relay init` lists the routes before it migrates.
func (s *store) List(ctx context.Context, _ ...string) (entries []state.Entry, err error) {
	err = s.db.Transact(ctx, timeout, func(batch *pgx.Batch) {
		batch.Queue(`
			SELECT route, coalesce(notes ->> $1::text, ''), generation, coalesce(CASE WHEN expires_at > clock_timestamp() THEN holder END, '')
			FROM relay.routes WHERE strpos(route, '@') = 0 ORDER BY route COLLATE "C"`, string(state.Identity)).
			Query(func(rows pgx.Rows) (err error) {
				entries, err = pgx.CollectRows(rows, pgx.RowToStructByPos[state.Entry])
				return err
			})
	})
	if pgdb.Code(err) == "42P01" {
		return nil, nil
	}
	return entries, err
}

// Load still returns the position and generation if the rest is unreadable.
func (s *store) Load(ctx context.Context) (state.Record, error) {
	var stored record
	if err := s.transact(ctx, func(batch *pgx.Batch) { s.queueRead(batch, &stored) }); err != nil {
		return state.Record{}, err
	}
	return stored.decode()
}

func (s *store) Note(ctx context.Context, topic state.Topic, value string) error {
	return s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`
			INSERT INTO relay.routes AS r (route, notes) VALUES ($1, jsonb_strip_nulls(jsonb_build_object($2::text, nullif($3::text, ''))))
			ON CONFLICT (route) DO UPDATE SET notes = (r.notes - $2::text) || excluded.notes`, s.route, string(topic), value)
	})
}

// Reset leaves the holder and expiry alone, so that no other instance starts
// before the holder has noticed.
func (s *store) Reset(ctx context.Context, checkpoint state.Checkpoint) error {
	return s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`
			INSERT INTO relay.routes AS r (route, position, settled, generation, scope, gap) VALUES ($1, $2::jsonb, $3, $4, $5, $6)
			ON CONFLICT (route) DO UPDATE SET position = excluded.position, settled = excluded.settled,
				generation = greatest(r.generation, excluded.generation), scope = excluded.scope, gap = excluded.gap, pending = NULL,
				epoch = r.epoch + 1`,
			s.route, string(checkpoint.Position), state.EncodeMarks(checkpoint.Settled), checkpoint.Generation, checkpoint.Scope, checkpoint.Gap)
	})
}

func (s *store) Drop(ctx context.Context) (bool, error) {
	var dropped bool
	var left record
	err := s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`DELETE FROM relay.routes WHERE route = $1 AND expires_at <= clock_timestamp()`, s.route).Exec(noteChange(&dropped))
		batch.Queue(`DELETE FROM relay.parked WHERE route = $1 AND NOT EXISTS (SELECT FROM relay.routes WHERE route = $1)`, s.route)
		s.queueRead(batch, &left)
	})
	if err == nil && left.boot != "" {
		return false, &state.HeldError{Holder: left.Holder}
	}
	return dropped, err
}

func (s *store) Close() {
	s.db.Close()
	s.prepared = false
}
