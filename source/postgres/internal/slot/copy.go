package slot

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay/internal/pgdb"
)

// Copy makes a slot that starts where another now does, and returns that place.
// A temporary one ends with the connection, which may be one for replication.
func Copy(ctx context.Context, conn *pgconn.PgConn, original, name string, temporary bool) (confirmed uint64, err error) {
	results, err := conn.Exec(ctx, fmt.Sprintf("SELECT lsn FROM pg_copy_logical_replication_slot('%s', '%s', %t)", Bare(original), Bare(name), temporary)).ReadAll()
	if pgdb.Code(err) == "53400" {
		err = fmt.Errorf("a copy of slot %s needs a free one; drop a saved checkpoint, or raise max_replication_slots: %w", original, err)
	}
	if err != nil {
		return 0, err
	}
	at, err := pglogrepl.ParseLSN(string(results[0].Rows[0][0]))
	return uint64(at), err
}

// Bare removes from a name what no slot's has, so that it needs no quoting.
func Bare(name string) string {
	return strings.Map(func(char rune) rune {
		if char == '_' || char >= 'a' && char <= 'z' || char >= '0' && char <= '9' {
			return char
		}
		return -1
	}, name)
}

// TemporaryName is new each time.
func TemporaryName() string { return "relay_reading_" + strings.ToLower(rand.Text()) }

// Pin gives a holder a lasting copy of a route's slot. Teardown drops it.
// The copy is a failover slot if the original is one.
func (r Registry) Pin(ctx context.Context, original, holder string) error {
	db := pgdb.New(r.Connection)
	defer db.Close()
	var failover bool
	err := db.Do(ctx, 2*r.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		// The row comes first, so that the slot never looks like nobody's.
		_, err := conn.Exec(ctx, `INSERT INTO relay.slots (route, slot, lsn, plan) VALUES ($1, $2, '0/0', jsonb_build_object('copied_at', now())) ON CONFLICT DO NOTHING`,
			holder, r.Name(holder))
		if err == nil {
			_, err = Copy(ctx, conn.PgConn(), original, r.Name(holder), false)
		}
		if err != nil {
			return err
		}
		// The column is missing before Postgres 17.
		return conn.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_replication_slots s WHERE slot_name = $1 AND to_jsonb(s)->>'failover' = 'true')`, original).Scan(&failover)
	})
	if err != nil || !failover {
		return err
	}
	return r.FollowFailovers(ctx, r.Name(holder))
}

// FollowFailovers is for a copy, which does not by itself. It needs Postgres 17.
func (r Registry) FollowFailovers(ctx context.Context, name string) error {
	db := pgdb.New(r.Replicating(r.Timeout))
	defer db.Close()
	return db.Do(ctx, r.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.PgConn().Exec(ctx, "ALTER_REPLICATION_SLOT "+Bare(name)+" (FAILOVER true)").Close()
	})
}
