// Package conformance_test runs the public source suite on every built-in source.
package conformance_test

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
	"github.com/relay/relay/source/sourcetest"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for polls, so more may run at once than there are cores.
	_ = flag.Set("test.parallel", "6") // The command line still overrides it.
	testbed.Main(m)
}

// Each statement writes one event. Its arguments are the id, the aggregate's type and id, the event's type and the payload.
const (
	insertRow   = `INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload) VALUES ($1, $2, $3, $4, $5)`
	emitMessage = `SELECT pg_logical_emit_message(true, 'outbox', json_build_object(
		'id', $1::text, 'aggregate_type', $2::text, 'aggregate_id', $3::text, 'event_type', $4::text, 'payload', $5::json)::text)`
	changeRow = `INSERT INTO orders VALUES ($3, $1, $2::text || $4::text, $5)
		ON CONFLICT (id) DO UPDATE SET event_id = excluded.event_id, payload = excluded.payload`
)

// postgresFixture writes with a statement, and reads with the source that newSource makes for a max_event_size.
func postgresFixture(database *testbed.Database, statement string, newSource func(maxEventSize int) (relay.Source, error)) sourcetest.Fixture {
	conn := database.Session().Conn
	write := func(ctx context.Context, events []relay.Event, ending string) error {
		batch := &pgx.Batch{}
		batch.Queue("BEGIN")
		for _, event := range events {
			batch.Queue(statement, event.ID, event.AggregateType, event.AggregateID, event.Type, string(event.Payload))
		}
		batch.Queue(ending)
		return conn.SendBatch(ctx, batch).Close()
	}
	maxEventSize := 64 << 10
	return sourcetest.Fixture{
		NewSource: func() (relay.Source, error) { return newSource(maxEventSize) },
		Commit: func(ctx context.Context, events []relay.Event) error {
			rolledBack := events[0]
			rolledBack.ID = "00000000-0000-4000-8000-000000000000"
			if err := write(ctx, []relay.Event{rolledBack}, "ROLLBACK"); err != nil {
				return err
			}
			return write(ctx, events, "COMMIT")
		},
		// The event is far above max_event_size, so that even the WAL's reader keeps no copy of it.
		CommitStub: func(ctx context.Context, event relay.Event) (func() error, error) {
			raiseLimit := func() error {
				maxEventSize = 8 << 20
				return nil
			}
			return raiseLimit, write(ctx, []relay.Event{event}, "COMMIT")
		},
	}
}

func TestPostgresPoll(t *testing.T) {
	for _, progress := range []string{"cursor", "delete", "mark"} {
		t.Run(progress, func(t *testing.T) {
			sourcetest.Run(t, func(t *testing.T) sourcetest.Fixture {
				t.Parallel()
				database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
				fixture := postgresFixture(database, insertRow, func(maxEventSize int) (relay.Source, error) {
					return postgres.NewPoll(postgres.PollConfig{URL: database.URL, Progress: progress, MaxEventSize: maxEventSize, Timeout: time.Minute})
				})
				if progress == "cursor" {
					fixture.Discard = func(context.Context) error { return testbed.Exec(database.URL, "TRUNCATE outbox") }
				}
				return fixture
			})
		})
	}
}

func TestPostgresWAL(t *testing.T) {
	for capture, statement := range map[string]string{"outbox": insertRow, "messages": emitMessage, "changes": changeRow} {
		t.Run(capture, func(t *testing.T) {
			sourcetest.Run(t, func(t *testing.T) sourcetest.Fixture {
				t.Parallel()
				database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
				config := postgres.WALConfig{URL: database.URL, Capture: capture, Timeout: time.Minute}
				fixture := postgresFixture(database, statement, func(maxEventSize int) (relay.Source, error) {
					config.MaxEventSize = maxEventSize
					return postgres.NewWAL(config)
				})
				fixture.Discard = func(context.Context) error { return dropSlots(database) }
				t.Cleanup(func() { testkit.Check(t, dropSlots(database)) })
				if capture == "changes" {
					database.Exec("CREATE TABLE orders (id text PRIMARY KEY, event_id text, kind text, payload text)")
					config.Tables = []string{"orders"}
					fixture.Identify = identifyChange
				}
				return fixture
			})
		})
	}
}

// dropSlots waits until the server has noticed that the readers are closed.
func dropSlots(database *testbed.Database) error {
	return testkit.Until(func() error {
		return testbed.Exec(database.URL, "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()")
	})
}

// identifyChange returns the column event_id of a change. A snapshot's rows repeat the last change of each row.
func identifyChange(event *relay.Event) string {
	if event.Type == "snapshot" {
		return ""
	}
	var change struct {
		After struct {
			EventID string `json:"event_id"`
		}
	}
	if err := json.Unmarshal(event.Payload, &change); err != nil {
		return fmt.Sprintf("%s (%v)", event.ID, err)
	}
	return change.After.EventID
}
