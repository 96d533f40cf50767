package postgres_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// migratingTable is a table that gets random DDL and writes. Its columns are known by their places, since their names change.
// The first three are a constant for each row and two candidates for the primary key.
type migratingTable struct {
	*wal
	random  *rand.Rand
	name    string
	columns []migratingColumn
	// key is the place of the primary key. keyIsNew is set until the route has had a chance to see it in the catalog.
	key      int
	keyIsNew bool
	counter  int
	rows     []int
	// want has what the table said of each write at the time, and got what the route sent.
	want, got []rowChange
}

type migratingColumn struct{ name, kind, value string }

// rowChange has the row after an insert or update, and before a delete.
type rowChange struct {
	Type, Key string
	Row       map[string]json.RawMessage
}

func (m *migratingTable) fresh(prefix string) string {
	m.counter++
	return fmt.Sprint(prefix, m.counter)
}

func (m *migratingTable) alter(format string, arguments ...any) string {
	return "ALTER TABLE " + m.name + " " + fmt.Sprintf(format, arguments...) + ";"
}

func (m *migratingTable) row(number int) (found rowChange) {
	text := testbed.Column[string](m.Database, fmt.Sprintf("SELECT to_jsonb(t)::text FROM %s t WHERE %s = %d", m.name, m.columns[0].name, number))[0]
	testkit.Check(m.t, json.Unmarshal([]byte(text), &found.Row))
	found.Key = strings.Trim(string(found.Row[m.columns[m.key].name]), `"`)
	return found
}

func (m *migratingTable) expect(kind string, row rowChange) {
	row.Type = kind
	m.want = append(m.want, row)
}

func (m *migratingTable) write() {
	m.counter++
	if len(m.rows) < 2 || m.random.IntN(3) == 0 {
		values := []string{fmt.Sprint(m.counter), fmt.Sprint(m.counter + 1000), fmt.Sprint(m.counter + 2000)}
		for _, column := range m.columns[3:] {
			values = append(values, column.value)
		}
		m.Exec(fmt.Sprintf("INSERT INTO %s VALUES (%s)", m.name, strings.Join(values, ", ")))
		m.rows = append(m.rows, m.counter)
		m.expect("insert", m.row(m.counter))
		return
	}
	at := m.random.IntN(len(m.rows))
	before, where := m.row(m.rows[at]), fmt.Sprintf(" WHERE %s = %d", m.columns[0].name, m.rows[at])
	place := m.random.IntN(3)
	if place == 0 {
		m.Exec("DELETE FROM " + m.name + where)
		m.rows = slices.Delete(m.rows, at, at+1)
		m.expect("delete", before)
		return
	}
	m.Exec(fmt.Sprintf("UPDATE %s SET %s = %d", m.name, m.columns[place].name, m.counter+1000*place) + where)
	if place != m.key {
		m.expect("update", m.row(m.rows[at]))
		return
	}
	m.expect("delete", before)
	m.expect("insert", m.row(m.rows[at]))
}

func (m *migratingTable) migrate() {
	at, other := m.random.IntN(len(m.columns)), m.random.IntN(len(m.columns))
	column := &m.columns[at]
	switch choice := m.random.IntN(8); {
	case choice == 0 && !m.keyIsNew:
		m.key, m.keyIsNew = 3-m.key, true
		m.Exec(m.alter("DROP CONSTRAINT pk, ADD CONSTRAINT pk PRIMARY KEY (%s)", m.columns[m.key].name))
	case choice == 1:
		name := m.fresh("c")
		m.Exec(m.alter("RENAME %s TO %s", column.name, name))
		column.name = name
	case choice == 2 && at != other:
		m.Exec(m.alter("RENAME %s TO spare", column.name) + m.alter("RENAME %s TO %s", m.columns[other].name, column.name) + m.alter("RENAME spare TO %s", m.columns[other].name))
		column.name, m.columns[other].name = m.columns[other].name, column.name
	case choice == 3 && at >= 3:
		m.Exec("DROP TYPE " + column.kind + " CASCADE")
		m.columns = slices.Delete(m.columns, at, at+1)
	case choice == 4 && !m.keyIsNew:
		m.Exec(m.alter("ALTER %s TYPE %s", m.columns[m.key].name, []string{"bigint", "numeric"}[m.random.IntN(2)]))
	case choice == 5:
		m.Exec("ANALYZE " + m.name)
	default:
		kind := [][3]string{{"TYPE %s AS ENUM ('x', 'y')", "[]", "'{x,y}'"}, {"DOMAIN %s AS int", "", "0"}, {"DOMAIN %s AS bool[]", "", "'{t,f}'"}}[m.random.IntN(3)]
		added := migratingColumn{m.fresh("c"), m.fresh("type"), kind[2]}
		m.Exec("CREATE " + fmt.Sprintf(kind[0], added.kind) + ";" + m.alter("ADD %s %s%s", added.name, added.kind, kind[1]))
		m.columns = append(m.columns, added)
	}
}

func (m *migratingTable) consume(events []*relay.Event) {
	for _, event := range events {
		var payload struct{ Before, After map[string]json.RawMessage }
		if testkit.Check(m.t, json.Unmarshal(event.Payload, &payload)); event.Type == "delete" {
			payload.After = payload.Before
		}
		m.got = append(m.got, rowChange{event.Type, event.AggregateID, payload.After})
	}
}

func (c rowChange) text() string {
	text, _ := json.Marshal(c) // Its values were decoded from JSON.
	return string(text)
}

// expectConsumerHasTable applies the changes as a consumer would that knows each row by the column that no write changes.
func (m *migratingTable) expectConsumerHasTable() {
	keys := map[string][]string{}
	for _, got := range m.got {
		var number string
		var candidates []string
		for _, value := range got.Row {
			// The row's number is below 1,000, and the candidates for its key are above. Other columns have no number, or 0.
			switch n, err := strconv.Atoi(string(value)); {
			case err != nil || n == 0:
			case n < 1000:
				number = string(value)
			default:
				candidates = append(candidates, string(value))
			}
		}
		if keys[number] = slices.Sorted(slices.Values(candidates)); got.Type == "delete" {
			delete(keys, number)
		}
	}
	table := map[string][]string{}
	for _, number := range m.rows {
		row := m.row(number).Row
		table[strconv.Itoa(number)] = []string{string(row[m.columns[1].name]), string(row[m.columns[2].name])}
	}
	if len(m.got) != len(m.want) || !maps.EqualFunc(keys, table, slices.Equal) {
		m.t.Errorf("after %d of %d changes the consumer has %v, and the table %v", len(m.got), len(m.want), keys, table)
	}
}

func TestRandomMigrationsKeepEveryChangeAsItWas(t *testing.T) {
	t.Parallel()
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			m := &migratingTable{
				wal: newWAL(t, testbed.NewDatabase(t, testbed.SharedPostgres(t))), random: rand.New(rand.NewPCG(seed, 0)),
				name: "a", columns: []migratingColumn{{name: "n"}, {name: "id"}, {name: "code"}}, key: 1,
			}
			m.Exec("CREATE TABLE a (n int, id int CONSTRAINT pk PRIMARY KEY, code int); ALTER TABLE a REPLICA IDENTITY FULL")
			m.batchBytes = 2000
			m.begin(changesOf("a"), relay.Latest)
			for range 120 {
				switch choice := m.random.IntN(30); {
				case choice < 16:
					m.write()
				case choice < 27:
					m.migrate()
				case choice == 27:
					m.consume(m.catchUp())
				default:
					// The route restarts, and stays behind after one batch.
					m.close()
					m.consume(m.next())
					m.keyIsNew = false
				}
			}
			m.consume(m.catchUp())
			for i, want := range m.want {
				if i < len(m.got) && m.got[i].text() != want.text() {
					t.Fatalf("change %d is %s, want %s", i, m.got[i].text(), want.text())
				}
			}
			m.expectConsumerHasTable()
		})
	}
}

func TestRandomMigrationsOfAnOutboxKeepEveryEvent(t *testing.T) {
	t.Parallel()
	for seed, mode := range append([]string{"wal"}, outboxModes...) {
		t.Run(fmt.Sprint(mode, " seed ", seed), func(t *testing.T) {
			t.Parallel()
			r, random := newOutboxRoute(t, mode), rand.New(rand.NewPCG(uint64(seed), 0))
			names := []string{"id", "aggregate_type", "aggregate_id", "event_type", "payload", "headers", "created_at"}
			types := []string{"text", "text", "text", "text", "text", "jsonb", "timestamptz"}
			count := 0
			// The operator corrects the config only when the route halts.
			catchUp := func() {
				if r.readUpTo(count) != nil {
					r.use(postgres.Columns{ID: names[0], AggregateType: names[1], AggregateID: names[2], EventType: names[3], Payload: names[4], Headers: names[5], CreatedAt: names[6]})
				}
				r.expectEvents(count)
			}
			write := func() {
				count++
				r.Exec(fmt.Sprintf("INSERT INTO outbox (%s) VALUES (%s)", strings.Join(names, ", "), eventRow(count)))
			}
			for step := range 50 {
				at, other, fresh := random.IntN(len(names)), random.IntN(len(names)), fmt.Sprint("c", step)
				switch choice := random.IntN(12); {
				case choice < 2:
					r.Exec(renameColumn(names[at], fresh))
					names[at] = fresh
				case choice == 2 && at != other:
					r.Exec(renameColumn(names[at], fresh) + renameColumn(names[other], names[at]) + renameColumn(fresh, names[other]))
					names[at], names[other] = names[other], names[at]
				case choice == 3:
					// relay can tell which column a new one replaces only if it has seen the old one under that name.
					write()
					catchUp()
					write()
					r.Exec(fmt.Sprintf("ALTER TABLE outbox ADD %[1]s %[2]s; UPDATE outbox SET %[1]s = %[3]s", fresh, types[at], names[at]))
					r.Exec("ALTER TABLE outbox DROP " + names[at] + ";" + renameColumn(fresh, names[at]))
				case choice == 4:
					r.Exec("ALTER TABLE outbox DROP note, ADD note text")
				case choice == 5:
					r.close()
				case choice == 6:
					write()
					catchUp()
				default:
					write()
				}
			}
			write()
			catchUp()
		})
	}
}
