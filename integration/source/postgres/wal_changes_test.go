package postgres_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/source/postgres"
)

func changesOf(tables ...string) postgres.WALConfig {
	return postgres.WALConfig{Capture: "changes", Tables: tables}
}

// toasted is too large and too random to stay in its row.
const toasted = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n)"

func TestEveryKindOfChange(t *testing.T) {
	onWAL(t, `CREATE TABLE a (id int PRIMARY KEY, v text); CREATE SCHEMA s; CREATE TABLE s.b (x text, v int, y int, PRIMARY KEY (y, x));
		ALTER TABLE s.b REPLICA IDENTITY FULL; CREATE TABLE unlisted (n int); INSERT INTO a VALUES (0, 'old')`, func(w *wal) {
		w.begin(changesOf("a", "s.b"), relay.Earliest)
		w.expectChanges(`snapshot 0 {"before":null,"after":{"id":0,"v":"old"}}`)
		w.Exec(`INSERT INTO a VALUES (1, NULL); UPDATE a SET v = 'x' WHERE id = 1; UPDATE a SET id = 2 WHERE id = 1; DELETE FROM a WHERE id = 2;
			INSERT INTO unlisted VALUES (1); UPDATE unlisted SET n = 2;
			INSERT INTO s.b VALUES ('k', 1, 7); UPDATE s.b SET v = 2; DELETE FROM s.b; TRUNCATE a, s.b`)
		events := w.expectChanges(
			`insert 1 {"before":null,"after":{"id":1,"v":null}}`,
			`update 1 {"before":null,"after":{"id":1,"v":"x"}}`,
			`delete 1 {"before":{"id":1},"after":null}`,
			`insert 2 {"before":null,"after":{"id":2,"v":"x"}}`,
			`delete 2 {"before":{"id":2},"after":null}`,
			`insert ["k",7] {"before":null,"after":{"x":"k","v":1,"y":7}}`,
			`update ["k",7] {"before":{"x":"k","v":1,"y":7},"after":{"x":"k","v":2,"y":7}}`,
			`delete ["k",7] {"before":{"x":"k","v":2,"y":7},"after":null}`,
			`truncate  {"before":null,"after":null}`,
			`truncate  {"before":null,"after":null}`)
		expectRising(w.t, events)
		if events[0].AggregateType != "a" || events[9].AggregateType != "s.b" || !events[9].Barrier || events[7].Barrier {
			w.t.Errorf("%+v", events[9])
		}
	})
}

// A consumer of several pipelines would take such events for repeats.
func TestPipelinesThatSplitATransactionDeriveDistinctIDs(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)", func(w *wal) {
		var pipelines []*wal
		for i, config := range []postgres.WALConfig{{Capture: "messages"}, changesOf("a"), changesOf("b"), changesOf("a", "b")} {
			pipelines = append(pipelines, newWAL(w.t, w.Database))
			pipelines[i].route = fmt.Sprintf("p%d/sink", i)
			pipelines[i].begin(config, relay.Latest)
		}
		w.Exec(emit(true, "outbox", message("first")) + "INSERT INTO a VALUES (1); INSERT INTO b VALUES (1), (2)")
		w.Exec("TRUNCATE a, b")
		seen := map[string]string{}
		for i, count := range []int{1, 2, 3, 5} {
			events := pipelines[i].catchUp()
			if len(events) != count {
				w.t.Errorf("pipeline %d read [%s]", i, names(events))
			}
			for _, event := range events {
				change := event.Type + " " + event.AggregateType + " " + event.AggregateID
				if other, taken := seen[event.ID]; taken && other != change {
					w.t.Errorf("%s has the id of %s", change, other)
				}
				seen[event.ID] = change
			}
		}
	})
}

func TestUntouchedLargeValueIsNeverNull(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, n int, big text); INSERT INTO a VALUES (1, 0, "+toasted+")", func(w *wal) {
		w.begin(changesOf("a"), relay.Latest)
		w.Exec("UPDATE a SET n = 1; ALTER TABLE a REPLICA IDENTITY FULL; UPDATE a SET n = 2")
		big := testbed.Column[string](w.Database, "SELECT big FROM a")[0]
		w.expectChanges(
			`update 1 {"before":null,"after":{"id":1,"n":1},"unchanged":["big"]}`,
			fmt.Sprintf(`update 1 {"before":{"id":1,"n":1,"big":"%s"},"after":{"id":1,"n":2,"big":"%[1]s"}}`, big))
	})
}

func TestSchemaChangesAreDecodedAsTheyWere(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, middle int, last text); ALTER TABLE a REPLICA IDENTITY FULL", func(w *wal) {
		w.begin(changesOf("a"), relay.Latest)
		w.Exec(`INSERT INTO a VALUES (1, 1, 'x'); ALTER TABLE a DROP middle; INSERT INTO a VALUES (2, 'y');
			CREATE TYPE gone AS ENUM ('e'); ALTER TABLE a ADD e gone; ALTER TABLE a RENAME id TO key; INSERT INTO a VALUES (3, 'z', 'e'); DROP TYPE gone CASCADE`)
		w.expectChanges(
			`insert 1 {"before":null,"after":{"id":1,"middle":1,"last":"x"}}`,
			`insert 2 {"before":null,"after":{"id":2,"last":"y"}}`,
			`insert 3 {"before":null,"after":{"key":3,"last":"z","e":"e"}}`)
		w.Exec("ALTER TABLE a ALTER last TYPE bool USING true; INSERT INTO a VALUES (4, false)")
		w.expectChanges(`insert 4 {"before":null,"after":{"key":4,"last":false}}`)
	})
}

func TestColumnLists(t *testing.T) {
	onWAL(t, `CREATE TABLE a (id int PRIMARY KEY, name text, secret text); CREATE TABLE b (LIKE a INCLUDING ALL);
		ALTER TABLE a REPLICA IDENTITY FULL; INSERT INTO a VALUES (1, 'n', 's'); INSERT INTO b TABLE a`, func(w *wal) {
		config := changesOf("a", "b")
		for column, fix := range map[string]string{"a.secrte": "correct exclude_columns. If the column was dropped", "a.id": "is in the key"} {
			config.ExcludeColumns = []string{column}
			_, err := w.trySetUp(config)
			expectRefusal(w.t, err, fix)
		}
		config.ExcludeColumns, config.IncludeColumns, config.MaxEventSize = []string{"a.secret"}, []string{"b.name"}, 1000
		w.begin(config, relay.Earliest)
		const row = `{"id":1,"name":"n"}`
		w.expectChanges(`snapshot 1 {"before":null,"after":`+row+`}`, `snapshot 1 {"before":null,"after":`+row+`}`)
		w.close()
		w.Exec("UPDATE a SET secret = repeat('x', 200000); UPDATE b SET secret = 't'; ALTER TABLE a RENAME secret TO renamed; DELETE FROM a")
		w.expectChanges(`update 1 {"before":`+row+`,"after":`+row+`}`, `update 1 {"before":null,"after":`+row+`}`, `delete 1 {"before":`+row+`,"after":null}`)
	})
}

func TestExcludedColumnStaysHiddenThroughRenames(t *testing.T) {
	for _, statements := range []string{"ALTER TABLE a ADD secret text; UPDATE a SET id = id", "UPDATE a SET id = id; ALTER TABLE a DROP moved"} {
		onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, secret text); INSERT INTO a VALUES (1, 'hunter2')", func(w *wal) {
			w.begin(postgres.WALConfig{Capture: "changes", Tables: []string{"a"}, ExcludeColumns: []string{"a.secret"}}, relay.Latest)
			w.Exec("ALTER TABLE a RENAME secret TO moved;" + statements)
			w.expectChanges(`update 1 {"before":null,"after":{"id":1}}`)
		})
	}
}

func TestNewPartitionInventsNoNulls(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, n int) PARTITION BY RANGE (id); ALTER TABLE a REPLICA IDENTITY FULL", func(w *wal) {
		w.begin(changesOf("a"), relay.Latest)
		w.Exec("CREATE TABLE part PARTITION OF a DEFAULT; INSERT INTO a VALUES (1, 7); DELETE FROM a")
		w.expectChanges(`insert 1 {"before":null,"after":{"id":1,"n":7}}`, `delete 1 {"before":{"id":1},"after":null}`)
	})
}

func TestTableThatPublishingWouldBreakIsRefused(t *testing.T) {
	onWAL(t, `CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (1);
		CREATE TABLE deferred (n int PRIMARY KEY DEFERRABLE);
		CREATE TABLE nothing (n int PRIMARY KEY); ALTER TABLE nothing REPLICA IDENTITY NOTHING;
		CREATE TABLE parted (n int PRIMARY KEY) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF parted DEFAULT; ALTER TABLE part REPLICA IDENTITY NOTHING;
		CREATE UNLOGGED TABLE fleeting (n int PRIMARY KEY);
		CREATE TABLE indexed (id int PRIMARY KEY, code text NOT NULL UNIQUE); ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_code_key`, func(w *wal) {
		for table, fix := range map[string]string{
			"keyless": "add a primary key", "deferred": "deferrable", "nothing": "IDENTITY NOTHING", "parted": "partition", "fleeting": "logged", "absent": "does not exist",
		} {
			_, err := w.trySetUp(changesOf(table))
			expectRefusal(w.t, err, fix)
		}
		w.configure(changesOf("keyless"))
		script := w.source.SetupSQL([]string{walRoute})
		expectRefusal(w.t, testbed.Exec(w.URL, script), "no replica identity")
		w.Exec("UPDATE keyless SET n = 2")

		// A delete carries only the identity, so that has to be the key.
		w.begin(changesOf("indexed"), relay.Latest)
		w.Exec("INSERT INTO indexed VALUES (1, 'c'); DELETE FROM indexed")
		w.expectChanges(`insert c {"before":null,"after":{"id":1,"code":"c"}}`, `delete c {"before":{"code":"c"},"after":null}`)
	})
}

func TestGeneratedColumnsNeverFailTheApplication(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (2 * id) STORED); ALTER TABLE a REPLICA IDENTITY FULL; INSERT INTO a VALUES (1)", func(w *wal) {
		w.begin(changesOf("a"), relay.Earliest)
		row := `{"id":1}`
		if w.Number("SELECT current_setting('server_version_num')::bigint") >= 180000 {
			row = `{"id":1,"twice":2}`
		}
		w.expectChanges(`snapshot 1 {"before":null,"after":` + row + `}`)
		w.Exec("DELETE FROM a")
		w.expectChanges(`delete 1 {"before":` + row + `,"after":null}`)
	})
}

// Each value's JSON must be as given, and must turn back into the value.
func TestEveryBuiltInTypeLosesNothing(t *testing.T) {
	cases := [][3]string{
		{"bool", "true", `true`}, {"int2", "-32768", `-32768`}, {"int8", "9007199254740993", `9007199254740993`},
		{"numeric", "12345678901234567890.1000", `12345678901234567890.1000`}, {"numeric", "NaN", `"NaN"`},
		{"float8", "0.30000000000000004", `0.30000000000000004`}, {"float8", "1e300", `1e+300`}, {"float4", "-Infinity", `"-Infinity"`},
		{"money", "12.34", `"$12.34"`}, {"text", "é\"\\\n\x01", `"é\"\\\n\u0001"`}, {"text", "", `""`}, {"char(3)", "a", `"a  "`}, {"name", "n", `"n"`},
		{"bytea", `\x00ff`, `"\\x00ff"`}, {"uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", `"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"`},
		{"date", "2026-03-01", `"2026-03-01"`}, {"date", "0044-03-15 BC", `"0044-03-15 BC"`}, {"time", "24:00", `"24:00:00"`}, {"timetz", "01:02:03.4+05:45", `"01:02:03.4+05:45"`},
		{"timestamp", "2026-03-01 12:34:56.000001", `"2026-03-01T12:34:56.000001"`}, {"timestamp", "infinity", `"infinity"`},
		{"timestamptz", "2026-03-01 12:34:56.78+02", `"2026-03-01T10:34:56.78+00:00"`}, {"timestamptz", "0044-03-15 12:00+00 BC", `"0044-03-15T12:00:00+00:00 BC"`},
		{"interval", "1 mon -2 days +3 sec", `"1 mon -2 days +00:00:03"`},
		{"jsonb", `{"n": 1.10}`, `{"n": 1.10}`}, {"json", `{"a":1, "a":2}`, `{"a":1, "a":2}`},
		{"inet", "10.0.0.1", `"10.0.0.1"`}, {"cidr", "::/0", `"::/0"`}, {"macaddr8", "08:00:2b:01:02:03:04:05", `"08:00:2b:01:02:03:04:05"`},
		{"varbit", "010", `"010"`}, {"point", "(0.1,2)", `"(0.1,2)"`}, {"circle", "<(0,0),1>", `"<(0,0),1>"`}, {"tsvector", "a:1", `"'a':1"`},
		{"int4range", "[1,3]", `"[1,4)"`}, {"int4multirange", "{[1,2)}", `"{[1,2)}"`}, {"pg_lsn", "1/2", `"1/2"`}, {"oid", "7", `"7"`},
		{"int[]", "{{1,NULL},{3,4}}", `[[1,null],[3,4]]`}, {"int[]", "{}", `[]`}, {"int[]", "[0:1]={1,2}", `"[0:1]={1,2}"`},
		{"text[]", `{"NULL",NULL,"","a\"b,}"}`, `["NULL",null,"","a\"b,}"]`}, {"box[]", "{(1,1),(0,0);(2,2),(1,1)}", `["(1,1),(0,0)","(2,2),(1,1)"]`},
		{"timestamptz[]", `{"2026-03-01 00:00+00"}`, `["2026-03-01T00:00:00+00:00"]`},
		{"jsonb[]", `{"{\"a\": 1}",NULL}`, `[{"a": 1},null]`}, {"jsonb[]", `{"null",[1]}`, `"{\"null\",[1]}"`},
		{"positive", "5", `5`}, {"positive[]", "{5}", `[5]`}, {"pair", `(1,"a b")`, `"(1,\"a b\")"`}, {"int2vector", "1 2", `"1 2"`},
	}
	var columns, values, want []string
	for i, c := range cases {
		columns, values = append(columns, fmt.Sprintf("c%d %s", i, c[0])), append(values, "$v$"+c[1]+"$v$")
		want = append(want, fmt.Sprintf(`"c%d":%s`, i, c[2]))
	}
	add := "INSERT INTO a VALUES (1, " + strings.Join(values, ", ") + ");"
	after := `{"id":1,` + strings.Join(want, ",") + "}"
	testbed.OnEachPostgres(t, func(t *testing.T, server *testbed.Postgres) {
		w := newWAL(t, latinDatabase(t, server))
		w.Exec("CREATE DOMAIN positive AS int; CREATE TYPE pair AS (n int, s text); CREATE TABLE a (id int PRIMARY KEY, " + strings.Join(columns, ", ") + ");" + add)
		w.begin(changesOf("a"), relay.Earliest)
		w.expectChanges(`snapshot 1 {"before":null,"after":` + after + "}")
		w.Exec("TRUNCATE a;" + add)
		w.expectChanges(`truncate  {"before":null,"after":null}`, `insert 1 {"before":null,"after":`+after+"}")
		w.Exec("SET extra_float_digits = 3; DO $$ BEGIN ASSERT (SELECT a::text = json_populate_record(NULL::a, $j$" + after + "$j$)::text FROM a); END $$")
	})
}

func TestJSONNullIsToldFromNull(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, j jsonb, k jsonb)", func(w *wal) {
		w.begin(changesOf("a"), relay.Latest)
		w.Exec("INSERT INTO a VALUES (1, 'null', NULL)")
		w.expectChanges(`insert 1 {"before":null,"after":{"id":1,"j":null,"k":null},"json_null":["after.j"]}`)
	})
}

func TestOversizeRowIsAStubInSnapshotAndStream(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, small text, big text); INSERT INTO a VALUES (1, NULL, repeat('x', 5000000)), (2, NULL, '')", func(w *wal) {
		config := changesOf("a")
		config.MaxEventSize = 1000
		w.begin(config, relay.Earliest)
		events := w.expect("snapshot snapshot")
		w.Exec("INSERT INTO a SELECT id + 2, small, big FROM a ORDER BY id")
		for i, event := range append(events, w.expect("insert insert")...) {
			if strings.Contains(fmt.Sprint(event.Err()), "at least 50000") != (i%2 == 0) || event.AggregateID != fmt.Sprint(i+1) {
				w.t.Errorf("%s: %v", event.AggregateID, event.Err())
			}
		}
	})
}
