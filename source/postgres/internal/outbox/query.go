package outbox

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay/internal/pgdb"
)

// ErrChanged means that a reader's place, kept in memory, may no longer be true.
var ErrChanged = errors.New("the database restarted or the outbox was rewritten; going back to the stored checkpoint")

// Querier reads one table for as long as the database stays the same.
type Querier struct {
	DB *pgdb.DB
	// Table is a Table's Name.
	Table string
	// Unsorted has the planner use any index that spares it a sort.
	Unsorted bool
	// PlanOnce is for queries whose best plan does not depend on their arguments. Planning is most of what a small poll costs.
	PlanOnce bool
	// Guard, if set, takes the place of guardSQL.
	Guard *Guard

	guard string // the first transaction's result of guardSQL
	// direct is the connection, once it has shown that no pooler is in between.
	direct *pgx.Conn
	// settings is settingsSQL with the calls of these limits.
	settings, limits string
}

// Guard is a statement that follows each query in its transaction. It begins with two columns like those of guardSQL.
type Guard struct {
	sql       string
	arguments []string
	// visit gets the other columns, as text.
	visit func([][]byte)
}

// settingsSQL pins the plan whatever the statistics say, and the way that values print. The calls of a pgdb.Limits follow it.
const settingsSQL = `
	SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
		set_config('jit', 'off', true), set_config('row_security', 'off', true), set_config('max_parallel_workers_per_gather', '0', true),
		set_config('enable_sort', $1, true), set_config('DateStyle', 'ISO', true), set_config('TimeZone', 'UTC', true),
		set_config('plan_cache_mode', $2, true), set_config('relay.list', $3, true) IS NULL, `

// guardSQL returns a value that changes with the server's run and with the table's storage. It must
// follow the query, which may have waited for a TRUNCATE and holds the lock that keeps out the next.
const guardSQL = `SELECT concat_ws('/', ` + pgdb.Boot + `, $1::regclass::oid, pg_relation_filenode($1::regclass)), pg_backend_pid()`

// ListSQL is the list that SelectListed is given, as an array of a type.
func ListSQL(elementType string) string {
	return "(SELECT current_setting('relay.list')::" + elementType + "[])"
}

// step is one statement of a transaction.
type step struct {
	sql       string
	arguments []string
	formats   []int16
	// isQuery and isGuard mark the statements whose rows are read.
	isQuery, isGuard bool
}

// Query runs one read in one round trip and passes each row, in binary form and
// valid only during the call, to visit. Arguments are text, with "" for NULL.
// It returns ErrChanged unless the database is the one that the first query saw.
func (q *Querier) Query(ctx context.Context, timeout time.Duration, sql string, arguments []string, visit func([][]byte)) error {
	return q.Select(ctx, timeout, Statement{sql: sql, formats: []int16{pgx.BinaryFormatCode}}, arguments, visit)
}

// Select is Query for a Statement.
func (q *Querier) Select(ctx context.Context, timeout time.Duration, query Statement, arguments []string, visit func([][]byte)) error {
	return q.run(ctx, timeout, query, arguments, "", visit)
}

// SelectListed is Select for a statement that reads a long array from ListSQL. The server locks the table before
// it reads a statement's arguments. The array is sent before that, so that no lock is held while it arrives.
func (q *Querier) SelectListed(ctx context.Context, timeout time.Duration, query Statement, array string, visit func([][]byte)) error {
	return q.run(ctx, timeout, query, nil, array, visit)
}

func (q *Querier) run(ctx context.Context, timeout time.Duration, query Statement, arguments []string, list string, visit func([][]byte)) error {
	// The margin lets the server's own timeout arrive, which tells slow from dead.
	const margin = 2 * time.Second
	return q.DB.Do(ctx, timeout+margin, func(ctx context.Context, conn *pgx.Conn) error {
		limits, err := q.DB.Limits(ctx, timeout)
		if err != nil {
			return err
		}
		keepPlans := q.PlanOnce && conn == q.direct && limits.Streams
		steps := q.appendSteps(make([]step, 0, 5), limits, keepPlans, step{sql: query.sql, arguments: arguments, formats: query.formats}, list)
		batch, err := transaction(ctx, conn, steps, keepPlans)
		if err != nil {
			return err
		}
		results := conn.PgConn().ExecBatch(ctx, batch)
		guard := ""
		for at := 0; results.NextResult(); at++ {
			rows := results.ResultReader()
			for rows.NextRow() {
				switch {
				case steps[at].isQuery:
					visit(rows.Values())
				case steps[at].isGuard:
					guard = string(rows.Values()[0])
					if q.Guard != nil {
						q.Guard.visit(rows.Values()[2:])
					}
					// A pooler makes up the process id that it gives a client.
					if string(rows.Values()[1]) == strconv.FormatUint(uint64(conn.PgConn().PID()), 10) {
						q.direct = conn
					}
				}
			}
			_, _ = rows.Close() // results.Close returns the same error.
		}
		if err := results.Close(); err != nil {
			return err
		}
		if q.guard != "" && q.guard != guard {
			return ErrChanged
		}
		q.guard = guard
		return nil
	})
}

// appendSteps adds the statements of a query's transaction.
func (q *Querier) appendSteps(steps []step, limits pgdb.Limits, keepPlans bool, query step, list string) []step {
	planning := "force_custom_plan"
	if keepPlans {
		planning = "force_generic_plan"
	}
	if q.limits != limits.Calls {
		q.settings, q.limits = settingsSQL+limits.Calls, limits.Calls
	}
	steps = append(steps, step{sql: pgdb.Begin + " READ ONLY"}, step{sql: q.settings, arguments: []string{strconv.FormatBool(!q.Unsorted), planning, list}})
	guard := step{sql: guardSQL, arguments: []string{q.Table}, isGuard: true}
	if q.Guard != nil {
		guard.sql, guard.arguments = q.Guard.sql, q.Guard.arguments
	}
	// EXPLAIN cannot go in a cursor, and its result is small.
	if query.isQuery = true; limits.Streams || strings.HasPrefix(query.sql, "EXPLAIN") {
		return append(steps, query, guard, step{sql: "COMMIT"})
	}
	cursor := pgdb.NewCursor(query.sql, false)
	steps = append(steps, step{sql: cursor.Declare, arguments: query.arguments})
	for _, sql := range cursor.Run {
		steps = append(steps, step{sql: sql})
	}
	steps = append(steps, guard)
	for _, sql := range cursor.Send {
		steps = append(steps, step{sql: sql, formats: query.formats, isQuery: true})
	}
	return steps
}

func transaction(ctx context.Context, conn *pgx.Conn, steps []step, keepPlans bool) (*pgconn.Batch, error) {
	batch := &pgconn.Batch{}
	for _, step := range steps {
		if !keepPlans {
			batch.ExecParams(step.sql, parameters(step.arguments), nil, nil, step.formats)
			continue
		}
		statement, err := conn.Prepare(ctx, step.sql, step.sql) // The connection remembers it.
		if err != nil {
			return nil, err
		}
		batch.ExecPrepared(statement.Name, parameters(step.arguments), nil, step.formats)
	}
	return batch, nil
}

func parameters(arguments []string) [][]byte {
	values := make([][]byte, len(arguments))
	for i, argument := range arguments {
		if argument != "" {
			values[i] = []byte(argument)
		}
	}
	return values
}
