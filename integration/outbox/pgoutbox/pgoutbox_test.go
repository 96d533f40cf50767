package pgoutbox_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/propagation"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/drivers"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/outbox"
	"github.com/relay/relay/outbox/pgoutbox"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func table(name, payloadType string) string {
	return fmt.Sprintf(`CREATE TABLE %s (seq bigserial, id uuid NOT NULL, aggregate_type text, aggregate_id text, event_type text, payload %s, headers jsonb);`, name, payloadType)
}

func event(aggregate string, payload []byte) outbox.Event {
	return outbox.Event{AggregateType: "flight", AggregateID: aggregate, Type: "Booked", Payload: payload}
}

// transact commits unless the write fails, or what follows it.
func transact(ctx context.Context, client drivers.Client, writer pgoutbox.Writer, then func() error, events ...outbox.Event) error {
	if client.Pgx != nil {
		return pgx.BeginFunc(ctx, client.Pgx, func(tx pgx.Tx) error {
			if err := writer.Write(ctx, tx, events...); err != nil {
				return err
			}
			return then()
		})
	}
	tx, err := client.SQL.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if err := writer.WriteSQL(ctx, tx, events...); err != nil {
		return err
	}
	if err := then(); err != nil {
		return err
	}
	return tx.Commit()
}

func commit() error { return nil }

func TestPayloadsSurviveEveryColumnTypeAndDriver(t *testing.T) {
	drivers.Each(t, func(t *testing.T, db *testbed.Database, client drivers.Client) {
		documents := [][]byte{nil, []byte(`{"s": "é ' $1"}`), []byte(`{"s": "\\101\"\n"}`)}
		texts := append([][]byte{{}, []byte(`\x41`)}, documents...)
		db.Exec(`CREATE SCHEMA "My App"`)
		for columnType, payloads := range map[string][][]byte{"jsonb": documents, "json": documents, "text": texts, "bytea": append([][]byte{{0, 0xff}}, texts...)} {
			name, column := `"My App"."it's `+columnType+`"`, "convert_to(payload::text, 'UTF8')"
			if db.Exec(table(name, columnType)); columnType == "bytea" {
				column = "payload"
			}
			writer, together := pgoutbox.Writer{Table: "My App.it's " + columnType, Lock: true}, []outbox.Event{}
			for _, payload := range payloads {
				together = append(together, event("a", payload))
				testkit.Check(t, transact(t.Context(), client, writer, commit, event("a", payload)))
			}
			testkit.Check(t, transact(t.Context(), client, writer, commit, together...))
			if got := testbed.Column[[]byte](db, "SELECT "+column+" FROM "+name+" ORDER BY seq"); !reflect.DeepEqual(got, append(payloads, payloads...)) {
				t.Errorf("%s: got %q", columnType, got)
			}
		}
		testkit.Check(t, transact(t.Context(), client, pgoutbox.Writer{MessagePrefix: "outbox"}, commit, event("a", documents[2])))
	})
}

func TestLockMakesWritersTakeTurnsAndRollbackLeavesNothing(t *testing.T) {
	drivers.Each(t, func(t *testing.T, db *testbed.Database, client drivers.Client) {
		db.Exec(table("outbox", "text"))
		writer, abandoned := pgoutbox.Writer{Lock: true}, errors.New("abandoned")
		var second sync.WaitGroup
		err := transact(t.Context(), client, writer, func() error {
			second.Go(func() {
				if err := transact(t.Context(), client, writer, commit, event("b", []byte("second")), event("a", []byte("second"))); err != nil {
					t.Error(err)
				}
			})
			testkit.Eventually(t, "the second writer waits", func() bool {
				return db.Number("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'") == 1
			})
			// It waits for "a" before it takes "b".
			return errors.Join(transact(t.Context(), client, writer, commit, event("b", []byte("other"))), abandoned)
		}, event("a", []byte("first")))
		second.Wait()
		if got := fmt.Sprint(testbed.Column[string](db, "SELECT payload FROM outbox ORDER BY seq")); got != "[other second second]" || !errors.Is(err, abandoned) {
			t.Error(got, err)
		}
	})
}

func TestTraceContextIsAddedToACopy(t *testing.T) {
	const parent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
	db := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	db.Exec(table("outbox", "jsonb"))
	ctx := propagation.TraceContext{}.Extract(t.Context(), propagation.MapCarrier{"traceparent": parent, "tracestate": "a=1"})
	events := []outbox.Event{event("a", nil), event("a", nil)}
	events[0].Headers, events[1].Headers = map[string]string{"tenant": "acme"}, map[string]string{"traceparent": "own"}
	testkit.Check(t, pgx.BeginFunc(ctx, db.Session().Conn, func(tx pgx.Tx) error {
		return errors.Join(pgoutbox.Writer{}.Write(ctx, tx, events...), pgoutbox.Writer{}.Write(t.Context(), tx, event("a", nil)))
	}))
	want := `[{"tenant": "acme", "tracestate": "a=1", "traceparent": "` + parent + `"} {"traceparent": "own"} none]`
	if got := fmt.Sprint(testbed.Column[string](db, "SELECT coalesce(headers::text, 'none') FROM outbox ORDER BY seq")); got != want {
		t.Error(got)
	}
	if len(events[0].Headers) != 1 || events[0].ID != "" || db.Number("SELECT count(DISTINCT id) FROM outbox") != 3 {
		t.Errorf("the caller's events were changed, or share an id: %+v", events)
	}
}

func TestBadInputWritesNothing(t *testing.T) {
	db := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	db.Exec(table("outbox", "text"))
	conn := db.Session().Conn
	for want, spoil := range map[string]func(*pgoutbox.Writer, *outbox.Event){
		"events[1]: its Type is empty":    func(_ *pgoutbox.Writer, e *outbox.Event) { e.Type = "" },
		"AggregateID is empty":            func(_ *pgoutbox.Writer, e *outbox.Event) { e.AggregateID = "" },
		"Type must be UTF-8":              func(_ *pgoutbox.Writer, e *outbox.Event) { e.AggregateID = "\xff" },
		`its header "h"`:                  func(_ *pgoutbox.Writer, e *outbox.Event) { e.Headers = map[string]string{"h": "\x00"} },
		`payload of "outbox" to be bytea`: func(_ *pgoutbox.Writer, e *outbox.Event) { e.Payload = []byte{0xff} },
		"its Payload is not JSON":         func(w *pgoutbox.Writer, e *outbox.Event) { w.MessagePrefix, e.Payload = "outbox", []byte(`1, "id": 2`) },
		"either Table or MessagePrefix":   func(w *pgoutbox.Writer, _ *outbox.Event) { w.MessagePrefix, w.Table = "outbox", "outbox" },
		"is not a table's name":           func(w *pgoutbox.Writer, _ *outbox.Event) { w.Table = "a.b.c" },
		"at most 65536 bytes":             func(_ *pgoutbox.Writer, e *outbox.Event) { e.AggregateID = strings.Repeat("k", 64<<10+1) },
		"1001 headers": func(_ *pgoutbox.Writer, e *outbox.Event) {
			for e.Headers = map[string]string{}; len(e.Headers) <= 1000; {
				e.Headers[fmt.Sprint(len(e.Headers))] = ""
			}
		},
	} {
		writer, bad := pgoutbox.Writer{}, event("a", nil)
		spoil(&writer, &bad)
		testkit.Check(t, pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error {
			if err := writer.Write(t.Context(), tx, event("a", nil), bad); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %s", err, want)
			}
			return nil
		}))
	}
	if db.Number("SELECT count(*) FROM outbox") > 0 {
		t.Error("part of a call was written")
	}
}

func TestExamples(t *testing.T) {
	db := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	db.Exec(table("outbox", "jsonb") + "CREATE TABLE flights AS SELECT 'RL101' AS id, 0 AS seats_sold")
	t.Setenv("DATABASE_URL", db.URL)
	ExampleWriter_Write()
	ExampleWriter_WriteSQL()
	if got := fmt.Sprint(testbed.Column[string](db, "SELECT event_type FROM outbox ORDER BY seq")); got != "[FlightBooked GateChanged]" {
		t.Error(got)
	}
}
