package postgres_test

import (
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// runningAndBehind runs the test twice on the installed server: with a route that reads after each step, and with one that is stopped meanwhile.
// Each step is a transaction. The function run returns the events of the steps.
func runningAndBehind(t *testing.T, statements string, test func(w *wal, run func(steps ...string) []*relay.Event)) {
	for _, mode := range []string{"running", "behind"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			w := newWAL(t, testbed.NewDatabase(t, testbed.SharedPostgres(t)))
			w.Exec(statements)
			test(w, func(steps ...string) (events []*relay.Event) {
				if w.close(); mode == "running" {
					events = w.catchUp()
				}
				for _, step := range steps {
					if w.Exec(step); mode == "running" {
						events = append(events, w.catchUp()...)
					}
				}
				return append(events, w.catchUp()...)
			})
		})
	}
}

func typesAndKeys(events []*relay.Event) string {
	var all []string
	for _, event := range events {
		all = append(all, event.Type+" "+event.AggregateID)
	}
	return strings.Join(all, ", ")
}

func TestChangeKeepsTheKeyOfItsOwnTime(t *testing.T) {
	t.Parallel()
	const (
		twoRows = "INSERT INTO a VALUES (1, 'A'), (2, 'A');"
		correct = "UPDATE a SET code = 'B' WHERE id = 2;"
		replace = "ALTER TABLE a DROP CONSTRAINT a_pkey, ADD PRIMARY KEY (code);"
		before  = "insert 1, insert 2, update 2, "
	)
	for name, test := range map[string]struct {
		steps []string
		want  string
	}{
		"replaced":           {[]string{twoRows, correct, replace, "UPDATE a SET id = 7 WHERE id = 2"}, before + "update B"},
		"in one transaction": {[]string{twoRows + correct + replace, "DELETE FROM a WHERE id = 2"}, before + "delete B"},
		"after other DDL":    {[]string{twoRows, "CREATE INDEX ON a (code)", correct, replace, "DELETE FROM a WHERE id = 2"}, before + "delete B"},
		"dropped": {
			[]string{twoRows, correct, "ALTER TABLE a DROP CONSTRAINT a_pkey", "INSERT INTO a VALUES (1, 'C')", "DELETE FROM a WHERE code = 'C'"},
			before + "insert a, delete a",
		},
		"column dropped": {[]string{twoRows, correct, "ALTER TABLE a DROP id, ADD PRIMARY KEY (code); DELETE FROM a WHERE code = 'B'"}, before + "delete B"},
		"renamed twice":  {[]string{twoRows, "ALTER TABLE a RENAME id TO x", "UPDATE a SET code = 'B' WHERE x = 2", "ALTER TABLE a RENAME x TO y", "DELETE FROM a WHERE y = 2"}, before + "delete 2"},
		"names swapped": {
			[]string{twoRows, correct, "ALTER TABLE a RENAME id TO x; ALTER TABLE a RENAME code TO id; ALTER TABLE a RENAME x TO code", "DELETE FROM a WHERE code = 2"},
			before + "delete 2",
		},
		"retyped":        {[]string{twoRows, correct, "ALTER TABLE a ALTER id TYPE text", "UPDATE a SET id = 'x' WHERE id = '2'"}, before + "delete 2, insert x"},
		"index identity": {[]string{twoRows, correct, "CREATE UNIQUE INDEX u ON a (code); ALTER TABLE a REPLICA IDENTITY USING INDEX u", "DELETE FROM a WHERE id = 2"}, before + "delete B"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			runningAndBehind(t, "CREATE TABLE a (id int PRIMARY KEY, code text NOT NULL); ALTER TABLE a REPLICA IDENTITY FULL", func(w *wal, run func(...string) []*relay.Event) {
				w.begin(changesOf("a"), relay.Latest)
				if got := typesAndKeys(run(test.steps...)); got != test.want {
					w.t.Errorf("got %s, want %s", got, test.want)
				}
			})
		})
	}
}

func TestKeyAppliesAfterATransactionThatBeganBeforeIt(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, code text); ALTER TABLE a REPLICA IDENTITY FULL", func(w *wal) {
		w.begin(changesOf("a"), relay.Latest)
		w.Exec("INSERT INTO a VALUES (1, 'A')")
		early := w.Session()
		early.Exec("BEGIN; SELECT pg_current_xact_id()")
		w.Exec("ALTER TABLE a DROP CONSTRAINT a_pkey, ADD PRIMARY KEY (code)")
		early.Exec("INSERT INTO a VALUES (2, 'B'); COMMIT")
		w.Exec("INSERT INTO a VALUES (3, 'C')")
		if events := w.expect("insert insert insert"); events[2].AggregateID != "C" {
			w.t.Error(typesAndKeys(events))
		}
	})
}

func TestValuesOfDroppedTypesKeepTheirForm(t *testing.T) {
	onWAL(t, `CREATE TYPE role AS ENUM ('admin', 'guest'); CREATE DOMAIN amount AS int; CREATE TYPE pair AS (x int, y text);
		CREATE TABLE a (id int PRIMARY KEY, roles role[], n amount, ns amount[], p pair, ps pair[])`, func(w *wal) {
		w.begin(changesOf("a"), relay.Latest)
		w.Exec(`INSERT INTO a VALUES (1, '{admin,guest}', 5, '{6,7}', '(1,x)', '{"(1,x)"}');
			DROP TYPE role, pair CASCADE; DROP DOMAIN amount CASCADE; CREATE DOMAIN amount AS bool`)
		// relay never sees these types in the catalog.
		w.Exec(`CREATE TYPE mood AS ENUM ('sad'); CREATE DOMAIN doc AS jsonb; CREATE DOMAIN flags AS bool[];
			ALTER TABLE a ADD moods mood[], ADD d doc, ADD f flags; INSERT INTO a VALUES (2, '{sad}', '{"a": 1}', '{t}');
			DROP TYPE mood CASCADE; DROP DOMAIN doc, flags CASCADE`)
		w.expectChanges(
			`insert 1 {"before":null,"after":{"id":1,"roles":["admin","guest"],"n":5,"ns":[6,7],"p":"(1,x)","ps":["(1,x)"]}}`,
			`insert 2 {"before":null,"after":{"id":2,"moods":["sad"],"d":{"a": 1},"f":[true]}}`)
	})
}

func TestTableRenamedAndMovedWhileBehind(t *testing.T) {
	onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, code text); ALTER TABLE a REPLICA IDENTITY FULL", func(w *wal) {
		w.begin(changesOf("a"), relay.Latest)
		w.Exec(`INSERT INTO a VALUES (1, 'A'); ALTER TABLE a RENAME TO b; INSERT INTO b VALUES (2, 'A');
			CREATE SCHEMA moved; ALTER TABLE b SET SCHEMA moved; DELETE FROM moved.b WHERE id = 1`)
		expectRefusal(w.t, w.tryOpen(), "dropped or renamed")
		testkit.Must(w.trySetUp(changesOf("moved.b")))(w.t)
		if got := typesAndKeys(w.catchUp()); got != "insert 1, insert 2, delete 1" {
			w.t.Error(got)
		}
	})
}
