package postgres_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// onEachRowSource reads what the statements insert into an outbox, by polling and from the WAL, with a max_event_size of 64 KiB.
func onEachRowSource(t *testing.T, columns postgres.Columns, statements string, judge func(*testing.T, []*relay.Event)) {
	const limit = 64 << 10
	w := newWAL(t, testbed.NewDatabase(t, testbed.SharedPostgres(t)))
	o := outboxIn(t, w.Database)
	o.Exec("ALTER TABLE outbox ALTER headers TYPE text, ALTER event_type DROP NOT NULL")
	o.configure(postgres.PollConfig{Columns: columns, MaxEventSize: limit})
	w.begin(postgres.WALConfig{Columns: columns, MaxEventSize: limit}, relay.Latest)
	o.Exec(statements)
	polled, streamed := o.open(o.locate(relay.Earliest)).catchUp(), w.catchUp()
	t.Run("poll", func(t *testing.T) { judge(t, polled) })
	t.Run("wal", func(t *testing.T) { judge(t, streamed) })
}

// tooManyHeaders makes a row that is parked.
const tooManyHeaders = "(SELECT jsonb_object_agg(n, n) FROM generate_series(1, 1001) n)"

func insertHeaders(expressions ...string) string {
	return "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, headers) SELECT 'flight', '1', 'e', unnest(ARRAY[" + strings.Join(expressions, ", ") + "]);"
}

func TestLimitsOnHeaders(t *testing.T) {
	t.Parallel()
	const (
		many = "(SELECT json_object_agg(n, n) FROM generate_series(1, %d) n)::text"
		deep = `'{"h":' || repeat('[', %[1]d - 1) || repeat(']', %[1]d - 1) || '}'`
		long = "json_build_object('h', repeat('x', %d))::text"
	)
	rows := insertHeaders(fmt.Sprintf(many, 1000), fmt.Sprintf(many, 1001), fmt.Sprintf(deep, 1000), fmt.Sprintf(deep, 1001), fmt.Sprintf(long, 60_000), fmt.Sprintf(long, 1_000_000))
	faults := []string{"<nil>", "more than 1000 headers", "<nil>", "nested more than 1000 deep", "<nil>", "max_event_size is 65536"}
	onEachRowSource(t, postgres.Columns{}, rows, func(t *testing.T, events []*relay.Event) {
		for i, want := range faults {
			if event := events[i]; !strings.Contains(fmt.Sprint(event.Err()), want) || event.AggregateID != "1" || (event.Fault == nil) != (event.Ref() == "") {
				t.Errorf("got the fault %v and the ref %q, want %s", event.Err(), event.Ref(), want)
			}
		}
	})
}

// With the table's name for its type, a filter would drop the stub unseen. With none, it would not hold its aggregate back.
func TestStubTakesTheTablesNameOnlyIfItsHeadersHaveNoType(t *testing.T) {
	t.Parallel()
	rows := insertHeaders("json_build_object('kind', 'seat', 'h', repeat('x', 100000))::text", "json_build_object('kind', 'seat', 'h', repeat('x', 1000000))::text") + `
		INSERT INTO outbox (aggregate_type, aggregate_id, event_type, headers, payload) VALUES
			('', '1', NULL, '{"kind": "seat"}', NULL),
			('', '1', 'e', '{"kind": "seat"}', to_jsonb(repeat('x', 1000000))),
			('', '1', 'e', NULL, to_jsonb(repeat('x', 1000000)))`
	onEachRowSource(t, postgres.Columns{AggregateType: "header.kind"}, rows, func(t *testing.T, events []*relay.Event) {
		// The WAL loads more than a query does.
		for i, allowed := range [][2]string{{"", "seat"}, {"", ""}, {"seat", "seat"}, {"seat", "seat"}, {"outbox", "outbox"}} {
			if stub := events[i]; stub.Fault == nil || stub.AggregateType != allowed[0] && stub.AggregateType != allowed[1] {
				t.Errorf("row %d has the type %q, with the fault %v", i+1, stub.AggregateType, stub.Err())
			}
		}
	})
}

func TestRowWrittenBeforeItsTypesColumnExistedHasNoType(t *testing.T) {
	t.Parallel()
	w := newWAL(t, testbed.NewDatabase(t, testbed.SharedPostgres(t)))
	w.begin(postgres.WALConfig{}, relay.Latest)
	w.Exec("ALTER TABLE outbox DROP aggregate_type; INSERT INTO outbox (aggregate_id, event_type) VALUES ('1', 'a'); ALTER TABLE outbox ADD kind text")
	w.configure(postgres.WALConfig{Columns: postgres.Columns{AggregateType: "kind", AcceptChanges: []string{"aggregate_type"}}})
	if stub := w.expect("a")[0]; stub.Fault == nil || stub.AggregateType != "" {
		t.Errorf("got the type %q, with the fault %v", stub.AggregateType, stub.Err())
	}
}

func TestRowCannotPassForAChangeInDebeziumsFormat(t *testing.T) {
	t.Parallel()
	onEachRowSource(t, postgres.Columns{}, insertHeaders(`'{"__relay.key": "k", "a": "b", "__relay.table": "t"}'`), func(t *testing.T, events []*relay.Event) {
		if got := fmt.Sprint(events[0].Headers); got != "[{a b}]" {
			t.Error(got)
		}
	})
	_, err := postgres.NewPoll(postgres.PollConfig{URL: "postgres://127.0.0.1/app", Columns: postgres.Columns{ExtraHeaders: []string{"k:__relay.key"}}})
	if !strings.Contains(fmt.Sprint(err), "one of relay's own headers") {
		t.Error(err)
	}
}

func TestMessageNestedTooDeepStillNamesItsAggregate(t *testing.T) {
	t.Parallel()
	w := newWAL(t, testbed.NewDatabase(t, testbed.SharedPostgres(t)))
	w.begin(postgres.WALConfig{Capture: "messages"}, relay.Earliest)
	for _, depth := range []int{1000, 1001, 1_000_000} {
		content := `{"payload": ` + strings.Repeat("[", depth-1) + strings.Repeat("]", depth-1) + ", " + message("deep")[1:]
		w.Exec(emit(true, "outbox", content))
		event := w.expect("deep")[0]
		if refused := strings.Contains(fmt.Sprint(event.Err()), "nested more than 1000 deep"); refused != (depth > 1000) || event.AggregateID != "42" || refused && string(event.Payload) != content {
			t.Errorf("%d deep: aggregate %q, %d bytes, fault %v", depth, event.AggregateID, len(event.Payload), event.Err())
		}
	}
}

// The cast stands in for the seconds that the server takes to measure a huge json value.
func TestRowsThatTimeOutTogetherAreReadApart(t *testing.T) {
	t.Parallel()
	for _, progress := range []string{"cursor", "delete"} {
		t.Run(progress, func(t *testing.T) {
			t.Parallel()
			o := newOutbox(t)
			o.Exec(`CREATE TYPE slow AS ENUM ('x'); ALTER TABLE outbox ALTER payload TYPE slow USING NULL, ALTER payload SET DEFAULT 'x';
				CREATE FUNCTION unpack(slow) RETURNS text LANGUAGE sql AS 'SELECT ''x'' FROM pg_sleep(0.7)';
				CREATE CAST (slow AS text) WITH FUNCTION unpack;` + insert("a", "b", "c"))
			testkit.Must(o.trySetUp(postgres.PollConfig{Progress: progress, Timeout: 2 * time.Second}))(t)
			o.open(o.locate(relay.Earliest)).expect("a b c")
		})
	}
}
