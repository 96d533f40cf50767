package integration

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"
	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/propagation"

	"github.com/relay/relay/dedupe/pginbox"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/outbox"
	"github.com/relay/relay/outbox/dynamooutbox"
	"github.com/relay/relay/outbox/pgoutbox"
)

const writersTrace = "00-" + traceID + "-" + writerSpan + "-01"

func tracedContext(t *testing.T) context.Context {
	return propagation.TraceContext{}.Extract(t.Context(), propagation.MapCarrier{"traceparent": writersTrace})
}

// manualSQL is the statement in docs/guides/go-and-sql.md whose comment begins with a word.
func manualSQL(t *testing.T, word string) string {
	match := regexp.MustCompile("(?s)```sql\n-- " + word + "[^\n]*\n(.*?)```").FindSubmatch(testkit.Must(os.ReadFile("../docs/guides/go-and-sql.md"))(t))
	if match == nil {
		t.Fatal("the manual has no SQL to ", word)
	}
	return string(match[1])
}

// expectWritten takes a line for each event, and wants the writer's trace in all.
func expectWritten(t *testing.T, from destination, want ...string) {
	t.Helper()
	var got []string
	for _, message := range testkit.Must(from.read())(t) {
		h, body := message.Headers, string(message.Body)
		if message.Body == nil {
			body = "NULL"
		}
		if got = append(got, fmt.Sprintf("%s/%s %s [%s] %s", h["aggregate_type"], h["aggregate_id"], h["event_type"], h["tenant"], body)); h["traceparent"] != writersTrace {
			t.Errorf("no trace in %q", h)
		}
	}
	if strings.Join(got, "\n") != strings.Join(want, "\n") {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestLibraryAndManualWriteWhatRelayReads(t *testing.T) {
	t.Parallel()
	for statement, writer := range map[string]pgoutbox.Writer{"Write": {Lock: true}, "Emit": {MessagePrefix: "outbox"}} {
		t.Run(statement, func(t *testing.T) {
			_, sink := fakeQueue(t, "events.fifo")
			d, ctx := newDeployment(t, testbed.SharedPostgres(t)), tracedContext(t)
			source := polling(d.URL)
			if writer.MessagePrefix != "" {
				source = fmt.Sprintf("type: postgres-wal, url: %q, capture: messages", d.URL)
			}
			d.configure(source, sink)
			d.expect(0, "init")
			const payload = `{"n": 12345678901234567890.10, "s": "<é\\\""}`
			booked := outbox.Event{AggregateType: "flight", AggregateID: `R"1`, Type: "Booked", Payload: []byte(payload), Headers: map[string]string{"tenant": "acme"}}
			conn, abandoned := d.Session().Conn, errors.New("abandoned")
			for _, ending := range []error{abandoned, nil} {
				if err := pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
					testkit.Check(t, writer.Write(ctx, tx, booked, outbox.Event{AggregateType: "flight", AggregateID: `R"1`, Type: "Deleted"}))
					testkit.Must(tx.Exec(ctx, manualSQL(t, statement), "flight", `R"1`, "Plain", payload, `{"traceparent": "`+writersTrace+`"}`))(t)
					return ending
				}); !errors.Is(err, ending) {
					t.Fatal(err)
				}
			}
			d.drain()
			expectWritten(t, sink, `flight/R"1 Booked [acme] `+payload, `flight/R"1 Deleted [] NULL`, `flight/R"1 Plain [] `+payload)
		})
	}
}

func TestManualSharesItsLockAndInboxWithTheLibrary(t *testing.T) {
	t.Parallel()
	d, ctx := deploy(t, printed), t.Context()
	if manualSQL(t, "Create") != pginbox.Schema {
		t.Error("the manual's inbox is not pginbox.Schema")
	}
	d.Exec(manualSQL(t, "Create"))
	tx := testkit.Must(d.Session().Conn.Begin(ctx))(t)
	testkit.Must(tx.Exec(ctx, manualSQL(t, "Lock"), "flight", "a"))(t)
	other := d.Session()
	other.Exec("SET lock_timeout = '10ms'")
	err := pgx.BeginFunc(ctx, other.Conn, func(tx pgx.Tx) error {
		return pgoutbox.Writer{Lock: true}.Write(ctx, tx, outbox.Event{AggregateType: "flight", AggregateID: "a", Type: "Booked"})
	})
	testkit.Check(t, contains(fmt.Sprint(err), "55P03"))

	byManual := func(id string) bool {
		return testkit.Must(tx.Exec(ctx, manualSQL(t, "Claim"), "mail", id))(t).RowsAffected() == 1
	}
	byLibrary := func(id string) bool { return testkit.Must(pginbox.Inbox{Consumer: "mail"}.Claim(ctx, tx, id))(t) }
	if got := fmt.Sprint(byManual("e1"), byManual("e1"), byLibrary("e1"), byLibrary("e2"), byManual("e2")); got != "true false false true false" {
		t.Error(got)
	}
	testkit.Check(t, tx.Commit(ctx))
	d.Exec("UPDATE inbox SET claimed_at = now() - interval '31 days' WHERE id = 'e1'")
	testkit.Must(d.Session().Conn.Exec(ctx, manualSQL(t, "Prune"), "mail"))(t)
	if left := fmt.Sprint(testbed.Column[string](d.Database, "SELECT id FROM inbox")); left != "[e2]" {
		t.Error(left)
	}
}

func TestLibraryWritesWhatRelayReadsFromDynamo(t *testing.T) {
	t.Parallel()
	ctx := tracedContext(t)
	t.Run("attribute", func(t *testing.T) {
		_, sink := fakeQueue(t, "events.fifo")
		d := newDynamoDeployment(t)
		d.onMoto("", sink)
		first := testkit.Must(dynamooutbox.Attribute(ctx, outbox.Event{Type: "Booked", Payload: []byte(`{"n": 1.10}`)}, outbox.Event{Type: "Binary", Payload: []byte{0xff}}))(t)
		second := testkit.Must(dynamooutbox.Attribute(ctx, outbox.Event{Type: "Empty", Payload: []byte{}}, outbox.Event{Type: "Deleted"}))(t)
		for n, events := range []types.AttributeValue{first, first, second} {
			item := attributes{"id": text("a"), "n": text(fmt.Sprint(n)), "outbox": events}
			testkit.Must(d.moto.Client.PutItem(ctx, &dynamodb.PutItemInput{TableName: &d.table, Item: item}))(t)
		}
		d.drain()
		expectWritten(t, sink, d.table+`/a Booked [] {"n": 1.10}`, d.table+"/a Binary [] \xff", d.table+"/a Empty [] ", d.table+"/a Deleted [] NULL")
	})
	t.Run("outbox", func(t *testing.T) {
		_, sink := fakeQueue(t, "events.fifo")
		d := newDynamoDeployment(t)
		d.onMoto(", capture: outbox", sink)
		event := outbox.Event{AggregateType: "flight", AggregateID: "a", Type: "Booked", Payload: []byte("{}"), Headers: map[string]string{"tenant": "acme"}}
		put := testkit.Must(dynamooutbox.Put(ctx, d.table, event))(t)
		testkit.Must(d.moto.Client.TransactWriteItems(ctx, &dynamodb.TransactWriteItemsInput{TransactItems: []types.TransactWriteItem{put}}))(t)
		d.drain()
		expectWritten(t, sink, "flight/a Booked [acme] {}")
	})
}
