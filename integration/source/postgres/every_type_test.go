package postgres_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// typeSamples has values of each type, by its name in pg_type. A type with none cannot be written by a client.
var typeSamples = map[string][]string{
	"bool": {"t", "f"}, "bytea": {`\x00ff`, "order-7", `{"a": "é"}`}, "char": {"a", `\377`}, "name": {"a b "},
	"int2": {"-7"}, "int4": {"1700000000", "0"}, "int8": {"1700000000123", "-9223372036854775808"},
	"float4": {"0.1", "3.4e38", "NaN"}, "float8": {"0.30000000000000004", "1.7e15", "-Infinity"}, "numeric": {"1700000000.120", "NaN"}, "money": {"-1234.5"},
	"text": {` é"\ `, `[["a", 1]]`, "2001-02-03 04:05:06"}, "varchar": {"a ", "?"}, "bpchar": {"a  ", " b"},
	"json": {`{"a" : 1.10, "a": null}`, "null"}, "jsonb": {`[{"key": "a", "value": 1e3}]`, `"x"`}, "jsonpath": {"$.a[*] ? (@ > 1)"},
	"xml": {`<?xml version="1.0" encoding="UTF-8"?><a>é</a>`}, "uuid": {"A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"},
	"date": {"2001-02-03", "infinity", "0044-03-15 BC"}, "time": {"04:05:06.7"}, "timetz": {"04:05:06+05:45"}, "interval": {"1 year -2 days 03:04:05.6"},
	"timestamp": {"2001-02-03 04:05:06.7", "infinity"}, "timestamptz": {"2001-02-03 04:05:06.7+02", "12001-01-01Z"},
	"inet": {"10.0.0.1", "::1/64"}, "cidr": {"10.0.0.1"}, "macaddr": {"08002b010203"}, "macaddr8": {"08002b0102030405"}, "bit": {"101"}, "varbit": {"01"},
	"point": {"(0.1,0.30000000000000004)"}, "line": {"{1,2,3}"}, "lseg": {"(0,0),(1,1)"}, "box": {"(0,0),(1,1)"}, "path": {"[(0,0),(1,1)]"},
	"polygon": {"(0,0),(1,1),(1,0)"}, "circle": {"<(0,0),1>"}, "tsvector": {"a:1 b"}, "tsquery": {"a & !b"},
	"int4range": {"[1,5]", "empty"}, "int8range": {"(,5]"}, "numrange": {"[1.10,2)"}, "daterange": {"[2001-02-03,)"}, "tsrange": {"[2001-02-03,)"}, "tstzrange": {"[2001-02-03Z,)"},
	"int4multirange": {"{[1,2],[5,6]}"}, "int8multirange": {"{}"}, "nummultirange": {"{[1.10,2)}"},
	"datemultirange": {"{[2001-02-03,)}"}, "tsmultirange": {"{[2001-02-03,)}"}, "tstzmultirange": {"{[2001-02-03Z,)}"},
	"oid": {"16453"}, "tid": {"(1,2)"}, "xid": {"7"}, "xid8": {"7"}, "cid": {"7"}, "pg_lsn": {"1/A"}, "pg_snapshot": {"1:5:2"}, "txid_snapshot": {"1:5:2"},
	"int2vector": {"1 2"}, "oidvector": {"1 2"}, "aclitem": {"=r/pg_monitor"}, "refcursor": {"c"},
	"regclass": {"pg_class"}, "regcollation": {`"C"`}, "regconfig": {"english"}, "regdictionary": {"simple"}, "regnamespace": {"public"}, "regoper": {"||/"},
	"regoperator": {"+(int,int)"}, "regproc": {"now"}, "regprocedure": {"abs(int)"}, "regrole": {"pg_monitor"}, "regtype": {"int"},
	"gtsvector": nil, "pg_node_tree": nil, "pg_ndistinct": nil, "pg_dependencies": nil, "pg_mcv_list": nil, "pg_brin_bloom_summary": nil, "pg_brin_minmax_multi_summary": nil,
	"mood": {"so so"}, "pair": {"(,)", "(1,)"},
}

// sampleType is a type as SQL names it, with expressions of that type.
type sampleType struct {
	name   string
	values []string
}

// everyType makes an enum with a cast of its own, a composite type, and a domain over a domain over each type.
// It returns each type, and at random either its array or that domain too. Both are always there for the types that relay converts.
func everyType(t *testing.T, database *testbed.Database, random *rand.Rand) (types []sampleType) {
	database.Exec(`CREATE TYPE mood AS ENUM ('so so'); CREATE TYPE pair AS (a int, b text);
		CREATE FUNCTION shout(mood) RETURNS text LANGUAGE sql AS $$SELECT 'SO SO'$$; CREATE CAST (mood AS text) WITH FUNCTION shout`)
	var domains string
	for _, name := range testbed.Column[string](database, `SELECT typname::text FROM pg_type WHERE typname IN ('mood', 'pair')
		OR typnamespace = 'pg_catalog'::regnamespace AND typtype IN ('b', 'r', 'm') AND typoutput <> 'array_out'::regproc ORDER BY 1`) {
		samples, known := typeSamples[name]
		if !known {
			t.Errorf("typeSamples lacks %s", name)
		}
		if samples == nil || name == "oid" { // TestLargeObjectColumnIsRefused has oid.
			continue
		}
		plain, array := sampleType{name: `"` + name + `"`}, sampleType{name: `"` + name + `"[]`}
		for _, sample := range samples {
			value := "$$" + sample + "$$::" + plain.name
			plain.values, array.values = append(plain.values, value), append(array.values, "array_append(NULL::"+array.name+", "+value+") || NULL::"+plain.name)
		}
		if strings.HasSuffix(name, "vector") {
			array.values = []string{`'{"` + samples[0] + `"}'::` + array.name}
		}
		converted, heads := slices.Contains([]string{"bool", "bytea", "bpchar", "timestamp", "int8"}, name), random.IntN(2) == 0
		if types = append(types, plain); converted || heads {
			types = append(types, array)
		}
		if converted || !heads {
			domains += fmt.Sprintf(`CREATE DOMAIN inner_%[1]s AS "%[1]s"; CREATE DOMAIN outer_%[1]s AS inner_%[1]s;`, name)
			types = append(types, sampleType{"outer_" + name, plain.values})
		}
	}
	database.Exec(domains)
	return types
}

// hostileDatabase has every setting that changes how values are printed.
func hostileDatabase(t *testing.T, server *testbed.Postgres) *testbed.Database {
	database := testbed.NewDatabase(t, server)
	for _, setting := range []string{"DateStyle = 'German'", "TimeZone = 'Asia/Kathmandu'", "bytea_output = 'escape'", "IntervalStyle = 'sql_standard'", "extra_float_digits = -5"} {
		database.Exec("ALTER DATABASE " + database.Name + " SET " + setting)
	}
	return database
}

// Each type in turn becomes the type of every column that an event is made from.
func TestEveryTypeGivesTheSameEventByEveryPath(t *testing.T) {
	t.Parallel()
	const seed, rows = 1, 3
	random := rand.New(rand.NewPCG(seed, 0))
	database := hostileDatabase(t, testbed.SharedPostgres(t))
	types := everyType(t, database, random)
	parts := []string{"id", "aggregate_type", "aggregate_id", "event_type", "payload", "headers", "created_at", "extra"}
	columns := postgres.Columns{ExtraHeaders: []string{"extra"}}
	database.Exec(valueTable(strings.Join(parts, " text, ") + " text"))
	w, session := newWAL(t, database), database.Session()
	o := &outbox{Database: database, t: t, batchBytes: 1 << 20}
	o.configure(postgres.PollConfig{Columns: columns})
	w.begin(postgres.WALConfig{Columns: columns}, relay.Latest)

	// Each type is read from the table while the table has it, and from the stream afterwards.
	// Polling in every mode, a backfill, a replay and a reload all select rows in the same way.
	var polled []*relay.Event
	for _, each := range types {
		var changes, tuples []string
		for _, part := range parts {
			changes = append(changes, fmt.Sprintf("ALTER %s TYPE %s USING NULL", part, each.name))
		}
		for row := range rows {
			values := make([]string, len(parts))
			for i := range values {
				if values[i] = each.values[(row+i)%len(each.values)]; i >= 4 && random.IntN(4) == 0 {
					values[i] = "NULL"
				}
			}
			tuples = append(tuples, "("+strings.Join(values, ", ")+")")
		}
		session.Exec(fmt.Sprintf("DELETE FROM outbox; ALTER TABLE outbox %s; INSERT INTO outbox (%s) VALUES %s",
			strings.Join(changes, ", "), strings.Join(parts, ", "), strings.Join(tuples, ", ")))
		r := o.open(o.locate(relay.Earliest))
		polled = append(polled, r.catchUp()...)
		r.Close()
	}
	session.Exec("DELETE FROM outbox")
	streamed := w.catchUp()
	if len(streamed) != rows*len(types) || len(polled) != len(streamed) {
		t.Fatalf("streamed %d events and polled %d, for %d types", len(streamed), len(polled), len(types))
	}
	for i, event := range streamed {
		if got, want := showEvent(polled[i]), showEvent(event); got != want || event.Fault != nil {
			t.Errorf("%s:\npolled   %s\nstreamed %s\ndefect %v", types[i/rows].name, got, want, event.Err())
		}
	}
}

// A backfill by key reads rows as a snapshot does, so this covers its values too.
func TestEveryTypeIsTheSameInASnapshotAndInTheStream(t *testing.T) {
	t.Parallel()
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		w := newWAL(t, hostileDatabase(t, server))
		var columns, values []string
		for _, each := range everyType(t, w.Database, rand.New(rand.NewPCG(2, 0))) {
			for _, value := range each.values {
				columns, values = append(columns, fmt.Sprintf("c%d %s", len(columns), each.name)), append(values, value)
			}
		}
		// A row must fit a page.
		var tables []string
		var inserts string
		for first := 0; first < len(columns); first += 100 {
			name, end := fmt.Sprint("things", first), min(first+100, len(columns))
			w.Exec(fmt.Sprintf("CREATE TABLE %s (id int PRIMARY KEY, %s)", name, strings.Join(columns[first:end], ", ")))
			tables, inserts = append(tables, name), inserts+fmt.Sprintf("INSERT INTO %s VALUES (:id, %s);", name, strings.Join(values[first:end], ", "))
		}
		w.Exec(strings.ReplaceAll(inserts, "(:id", "(1"))
		w.begin(postgres.WALConfig{Capture: "changes", Tables: tables}, relay.Earliest)
		snapshot := w.expect(strings.TrimSpace(strings.Repeat("snapshot ", len(tables))))
		w.Exec(strings.ReplaceAll(inserts, "(:id", "(2"))
		for i, event := range w.expect(strings.TrimSpace(strings.Repeat("insert ", len(tables)))) {
			if want := bytes.Replace(snapshot[i].Payload, []byte(`"id":1`), []byte(`"id":2`), 1); !bytes.Equal(event.Payload, want) || event.Fault != nil {
				t.Errorf("stream   %s\nsnapshot %s\ndefect %v", event.Payload, want, event.Err())
			}
		}
	})
}

func TestReloadedRowEqualsPolledRow(t *testing.T) {
	t.Parallel()
	o := &outbox{t: t, batchBytes: 4 << 20, Database: valueDatabase(t,
		valueTable("id inet, aggregate_id bytea, event_type char(9), payload bytea, created_at timestamp DEFAULT (now() AT TIME ZONE 'Asia/Tokyo')")+
			`INSERT INTO outbox (id, aggregate_id, event_type, payload) VALUES ('10.0.0.1', '\xff', 'e', repeat('x', 2000)::bytea), ('10.0.0.2', NULL, 'e', repeat('x', 2000)::bytea)`)}
	for _, progress := range []string{"delete", "cursor"} {
		testkit.Must(o.trySetUp(postgres.PollConfig{Progress: progress, MaxEventSize: 1024}))(t)
		stubs := o.open(o.locate(relay.Earliest)).expect("e e")
		o.Exec("UPDATE outbox SET payload = payload")
		o.configure(postgres.PollConfig{Progress: progress})
		fetch := o.source.Features().Fetch
		for i, want := range o.open(o.locate(relay.Earliest)).expect("e e") {
			if got := testkit.Must(fetch(t.Context(), stubs[i]))(t); showEvent(got) != showEvent(want) || stubs[i].AggregateID != want.AggregateID || stubs[i].Fault == nil {
				t.Errorf("progress %s: got %.200s, with the fault %v", progress, showEvent(got), got.Err())
			}
		}
	}
}
