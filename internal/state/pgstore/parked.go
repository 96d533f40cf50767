package pgstore

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/state"
)

// queueParking takes a condition with five arguments, of which the first is the route.
func queueParking(batch *pgx.Batch, write state.Write, inTerm string, term []any) {
	if len(write.Park) > 0 {
		var ordinals []uint64
		var refs []string
		var summaries, bodies [][]byte
		var amends []bool
		for _, parked := range write.Parking() {
			ordinals, refs, amends = append(ordinals, parked.Ordinal), append(refs, parked.Ref), append(amends, parked.Amends)
			summaries, bodies = append(summaries, parked.Summary), append(bodies, parked.Body)
		}
		batch.Queue(`
			WITH given AS (
				SELECT * FROM unnest($6::bigint[], $7::text[], $8::bytea[], $9::bytea[], $10::boolean[]) given (ordinal, ref, summary, body, amends)
				WHERE `+inTerm+`
			), amended AS (
				UPDATE relay.parked p SET ref = nullif(g.ref, ''), summary = g.summary, body = g.body
				FROM given g WHERE g.amends AND p.route = $1 AND p.ordinal = g.ordinal
			)
			INSERT INTO relay.parked (route, ordinal, ref, summary, body)
			SELECT $1, ordinal, nullif(ref, ''), summary, body FROM given WHERE NOT amends
			ON CONFLICT (route, ordinal) DO UPDATE SET ref = excluded.ref, summary = excluded.summary, body = excluded.body`,
			slices.Concat(term, []any{ordinals, refs, summaries, bodies, amends})...)
	}
	if len(write.Unpark) > 0 {
		batch.Queue(`DELETE FROM relay.parked WHERE route = $1 AND ordinal = ANY ($6::bigint[]) AND `+inTerm, slices.Concat(term, []any{write.Unpark})...)
	}
}

func collectInto(found *[]state.Parked) func(pgx.Rows) error {
	return func(rows pgx.Rows) (err error) {
		*found, err = pgx.CollectRows(rows, pgx.RowToStructByPos[state.Parked])
		return err
	}
}

func (s *store) ListParked(ctx context.Context, after uint64) (found []state.Parked, err error) {
	err = s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`
			SELECT ordinal, coalesce(ref, ''), summary, NULL::bytea FROM relay.parked
			WHERE route = $1 AND ordinal > $2 AND ordinal <= (SELECT last_parked FROM relay.routes WHERE route = $1) ORDER BY ordinal LIMIT 2000`,
			s.route, after).Query(collectInto(&found))
	})
	return found, err
}

func (s *store) ReadParked(ctx context.Context, ordinals []uint64) (found []state.Parked, err error) {
	err = s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`SELECT ordinal, coalesce(ref, ''), summary, body FROM relay.parked WHERE route = $1 AND ordinal = ANY ($2::bigint[]) ORDER BY ordinal`,
			s.route, ordinals).Query(collectInto(&found))
	})
	return found, err
}

func (s *store) SkipParked(ctx context.Context, ordinal uint64) error {
	return s.transact(ctx, func(batch *pgx.Batch) {
		batch.Queue(`DELETE FROM relay.parked WHERE route = $1 AND ordinal = $2`, s.route, ordinal)
	})
}
