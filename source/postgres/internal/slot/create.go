package slot

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// Origin is where a new slot begins.
type Origin struct {
	LSN position.LSN
	// Snapshot sees exactly the transactions that the slot will not give.
	Snapshot string
}

// CreationTime is the longest that Create takes, as a multiple of the Registry's Timeout.
const CreationTime = 4

// Create has to wait for every transaction that is writing. It logs which, and gives up after the Timeout.
func (r Registry) Create(ctx context.Context, control *pgx.Conn, name string, failover bool) (Origin, error) {
	ctx, cancel := context.WithTimeout(ctx, CreationTime*r.Timeout)
	defer cancel()
	conn, err := pgdb.Connect(ctx, r.Connection.Replicating(0))
	if err != nil {
		return Origin{}, err
	}
	defer conn.Close(ctx)
	// A server that is left waiting would keep a half-made slot. Some platforms refuse this setting.
	_ = conn.PgConn().Exec(ctx, "SET client_connection_check_interval = 500").Close()

	var origin Origin
	var blockers string
	done := make(chan error, 1)
	go func() {
		done <- panics.Catch(func() (err error) {
			origin, err = r.create(context.WithoutCancel(ctx), conn.PgConn(), name, failover)
			return err
		})
	}()
	for ended := ctx.Done(); ; {
		select {
		case err := <-done:
			if err != nil && blockers != "" {
				err = fmt.Errorf("slot %s cannot be created until %s ends; end it or wait, and try again: %w", name, blockers, err)
			}
			if err == nil {
				relay.RecordCreated(ctx, "replication slot", name)
			}
			return origin, err
		case <-ended:
			ended = nil
			interrupt(conn.PgConn())
		case <-time.After(min(time.Second, r.Timeout/4)):
			if now := findBlockers(ctx, control, conn.PgConn().PID()); now != blockers && now != "" {
				blockers = now
				slog.Warn("creating slot " + name + " is waiting for " + blockers)
			}
		}
	}
}

func interrupt(conn *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = conn.CancelRequest(ctx) // Failing that, lock_timeout ends the server's wait.
	_ = conn.Conn().SetDeadline(time.Now().Add(time.Second))
}

func (r Registry) create(ctx context.Context, conn *pgconn.PgConn, name string, failover bool) (Origin, error) {
	options := "USE_SNAPSHOT"
	if failover {
		options = "(SNAPSHOT 'use', FAILOVER true)"
	}
	var values []string
	for _, command := range []string{
		fmt.Sprintf("SET lock_timeout = %d", r.Timeout.Milliseconds()),
		// The transaction takes several round trips, and its snapshot holds back vacuum.
		fmt.Sprintf("SET idle_in_transaction_session_timeout = %d", r.Timeout.Milliseconds()),
		"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
		fmt.Sprintf("CREATE_REPLICATION_SLOT %s LOGICAL pgoutput %s", name, options),
		"SELECT '', pg_current_snapshot()",
		"COMMIT",
	} {
		results, err := conn.Exec(ctx, command).ReadAll()
		if err != nil {
			return Origin{}, err
		}
		if len(results) > 0 && len(results[0].Rows) > 0 {
			values = append(values, string(results[0].Rows[0][1]))
		}
	}
	lsn, err := pglogrepl.ParseLSN(values[0])
	return Origin{LSN: position.LSN(lsn), Snapshot: wellFormed(values[1])}, err
}

// wellFormed corrects the snapshot of a slot whose last awaited transactions rolled
// back. That leaves its xmax below its xmin, which Postgres prints but will not read.
func wellFormed(snapshot string) string {
	var xmin, xmax uint64
	if _, err := fmt.Sscanf(snapshot, "%d:%d:", &xmin, &xmax); err == nil && xmin > xmax {
		return fmt.Sprintf("%d:%[1]d:", xmin)
	}
	return snapshot
}

// findBlockers returns "" if it cannot tell.
func findBlockers(ctx context.Context, control *pgx.Conn, pid uint32) (blockers string) {
	_ = control.QueryRow(ctx, `
		SELECT coalesce(string_agg(CASE pid WHEN 0 THEN 'a prepared transaction (see pg_prepared_xacts)'
			ELSE format('the transaction of process %s (user %s, application %L)', pid, usename, application_name) END, ', '), '')
		FROM unnest(pg_blocking_pids($1)) pid LEFT JOIN pg_stat_activity USING (pid)`, int32(pid)).Scan(&blockers)
	return blockers
}
