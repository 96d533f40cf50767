package outbox

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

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
	// readsLSNs is set by a Flusher. Each read of events then stores the result of unflushedSQL in unflushed.
	readsLSNs bool
	unflushed string
}

// Guard is a statement that follows each query in its transaction. It begins with two columns like those of guardSQL.
type Guard struct {
	sql       string
	arguments []string
	// visit gets the other columns, as text.
	visit func([][]byte)
}

// settingsSQL pins the plan whatever the statistics say, and the way that values print. The calls of a pgdb.Limits follow it.
// EXECUTE and FETCH collect their result before they send it, and work_mem keeps a page of events out of temporary files.
const settingsSQL = `
	SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
		set_config('jit', 'off', true), set_config('row_security', 'off', true), set_config('max_parallel_workers_per_gather', '0', true),
		set_config('enable_sort', $1, true), set_config('DateStyle', 'ISO', true), set_config('TimeZone', 'UTC', true),
		set_config('bytea_output', 'hex', true), set_config('work_mem', '16MB', true), set_config('cursor_tuple_fraction', '1', true),
		set_config('plan_cache_mode', $2, true), set_config('relay.list', $3, true) IS NULL, ` + pgdb.FlushCommit + ", "

// guardSQL returns a value that changes with the server's run and with the table's storage. It must
// follow the query, which may have waited for a TRUNCATE and holds the lock that keeps out the next.
const guardSQL = `SELECT concat_ws('/', ` + pgdb.Boot + `, $1::regclass::oid, pg_relation_filenode($1::regclass)), pg_backend_pid()`

// ListSQL is the list that SelectListed is given, as an array of a type.
func ListSQL(elementType string) string {
	return "(SELECT current_setting('relay.list')::" + elementType + "[])"
}

// Query runs one read in one round trip and passes each row, in binary form and
// valid only during the call, to visit. See binaryRow for the types. Arguments are text, with "" for NULL.
// It returns ErrChanged unless the database is the one that the first query saw.
func (q *Querier) Query(ctx context.Context, timeout time.Duration, sql string, arguments []string, visit func([][]byte)) error {
	return q.Select(ctx, timeout, Statement{sql: sql}, arguments, visit)
}

// Select is Query for a Statement.
func (q *Querier) Select(ctx context.Context, timeout time.Duration, query Statement, arguments []string, visit func([][]byte)) error {
	return q.run(ctx, timeout, query, arguments, "", visit)
}

// SelectListed is Select for a statement that reads a long array from ListSQL, which keeps the array out of the plan.
func (q *Querier) SelectListed(ctx context.Context, timeout time.Duration, query Statement, array string, visit func([][]byte)) error {
	return q.run(ctx, timeout, query, nil, array, visit)
}

// run sends the transaction as one simple-protocol message, which the server reads whole before it takes a lock.
// With the extended protocol it would lock the table at Bind, and no timeout before Postgres 17 ends its wait for the rest.
func (q *Querier) run(ctx context.Context, timeout time.Duration, query Statement, arguments []string, list string, visit func([][]byte)) error {
	// The margin lets the server's own timeout arrive, which tells slow from dead.
	const margin = 2 * time.Second
	err := q.DB.Do(ctx, timeout+margin, func(ctx context.Context, conn *pgx.Conn) error {
		limits, err := q.DB.Limits(ctx, timeout)
		if err != nil {
			return err
		}
		keepPlans := q.PlanOnce && conn == q.direct && limits.Streams
		steps := q.appendSteps(make([]step, 0, 9), limits, keepPlans, query, arguments, list)
		batch := &pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, len(steps))}
		for _, step := range steps {
			if keepPlans && step.preparable {
				name, err := q.DB.Prepared(ctx, step.sql)
				if err != nil {
					return err
				}
				step.sql = executeSQL(name, len(step.arguments))
			}
			batch.Queue(step.sql, parameters(step.arguments)...)
		}
		guard, err := q.readResults(conn, conn.SendBatch(ctx, batch), steps, visit)
		if err != nil {
			return err
		}
		if q.guard != "" && q.guard != guard {
			return ErrChanged
		}
		q.guard = guard
		return nil
	})
	if query.layout != nil && pgdb.Code(err) == "42703" {
		return ErrColumnsChanged // Describing the table again says which column is missing.
	}
	return err
}

// step is one statement of a transaction.
type step struct {
	sql        string
	arguments  []string
	preparable bool
	result     result
}

// result says what a step's rows are.
type result int

const (
	ignoredResult result = iota
	queryResult
	guardResult
	unflushedResult
	sameColumnsResult
)

// appendSteps adds the statements of a query's transaction.
func (q *Querier) appendSteps(steps []step, limits pgdb.Limits, keepPlans bool, query Statement, arguments []string, list string) []step {
	planning := "force_custom_plan"
	if keepPlans {
		planning = "force_generic_plan"
	}
	if q.limits != limits.Calls {
		q.settings, q.limits = settingsSQL+limits.Calls, limits.Calls
	}
	begin := pgdb.Begin + " READ ONLY"
	if query.writes {
		begin = pgdb.Begin
	}
	steps = append(steps, step{sql: begin}, step{sql: q.settings, arguments: []string{strconv.FormatBool(!q.Unsorted), planning, list}, preparable: true})
	var held pgdb.Cursor
	switch {
	// EXPLAIN cannot go in a cursor, and its result is small.
	case strings.HasPrefix(query.sql, "EXPLAIN"):
		steps = append(steps, step{sql: query.sql, arguments: arguments, result: queryResult})
	case query.writes || limits.Streams && !query.binary:
		steps = append(steps, step{sql: query.sql, arguments: arguments, preparable: !query.manyRows, result: queryResult})
	case limits.Streams:
		steps = append(steps, step{sql: "DECLARE relay_rows BINARY NO SCROLL CURSOR FOR " + query.sql, arguments: arguments},
			step{sql: "FETCH ALL FROM relay_rows", result: queryResult})
	default:
		held = pgdb.NewCursor(query.sql, true)
		steps = append(steps, step{sql: held.Declare, arguments: arguments})
		for _, sql := range held.Run {
			steps = append(steps, step{sql: sql})
		}
	}
	guard := step{sql: guardSQL, arguments: []string{q.Table}, preparable: true, result: guardResult}
	if q.Guard != nil {
		guard.sql, guard.arguments = q.Guard.sql, q.Guard.arguments
	}
	steps = append(steps, guard)
	if query.layout != nil {
		steps = append(steps, step{sql: query.layout.sameColumnsSQL, preparable: true, result: sameColumnsResult})
	}
	if readsEvents := query.layout != nil; readsEvents && q.readsLSNs {
		steps = append(steps, step{sql: unflushedSQL, preparable: true, result: unflushedResult})
	}
	if held.Send == nil {
		return append(steps, step{sql: "COMMIT"})
	}
	for _, sql := range held.Send {
		steps = append(steps, step{sql: sql, result: queryResult})
	}
	return steps
}

// readResults closes the results, and returns the guard's first column.
func (q *Querier) readResults(conn *pgx.Conn, results pgx.BatchResults, steps []step, visit func([][]byte)) (guard string, err error) {
	defer func() { err = cmp.Or(err, results.Close()) }()
	var row binaryRow
	for _, step := range steps {
		rows, _ := results.Query() // rows.Err returns the same error.
		for rows.Next() {
			switch values := rows.RawValues(); step.result {
			case ignoredResult:
			case queryResult:
				if values, err = row.convert(rows.FieldDescriptions(), values); err != nil {
					rows.Close()
					return "", err
				}
				visit(values)
			case guardResult:
				guard = string(values[0])
				if q.Guard != nil {
					q.Guard.visit(values[2:])
				}
				// A pooler makes up the process id that it gives a client.
				if string(values[1]) == strconv.FormatUint(uint64(conn.PgConn().PID()), 10) {
					q.direct = conn
				}
			case unflushedResult:
				q.unflushed = string(values[0])
			case sameColumnsResult:
				if string(values[0]) != "t" {
					rows.Close()
					return "", ErrColumnsChanged
				}
			}
		}
		if err := rows.Err(); err != nil {
			return "", err
		}
	}
	return guard, nil
}

// executeSQL runs a prepared statement that has so many parameters.
func executeSQL(name string, count int) string {
	if count == 0 {
		return "EXECUTE " + name
	}
	placeholders := make([]string, count)
	for i := range placeholders {
		placeholders[i] = "$" + strconv.Itoa(i+1)
	}
	return "EXECUTE " + name + "(" + strings.Join(placeholders, ", ") + ")"
}

func parameters(arguments []string) []any {
	values := make([]any, len(arguments))
	for i, argument := range arguments {
		if argument != "" {
			values[i] = argument
		}
	}
	return values
}
