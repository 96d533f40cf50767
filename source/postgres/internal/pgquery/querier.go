package pgquery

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

// ErrChanged means that a reader's position, kept in memory, may no longer be true.
var ErrChanged = errors.New("the database restarted or the outbox was rewritten; going back to the stored checkpoint")

// ErrColumnsChanged means that a statement no longer reads the columns that the config names.
var ErrColumnsChanged = errors.New("the outbox's columns changed while it was being read")

// Querier reads one table for as long as the database stays the same.
type Querier struct {
	Session Session
	// Table is schema-qualified and quoted.
	Table string
	// Unsorted makes the planner use any index that spares it a sort.
	Unsorted bool
	// PlanOnce is for queries whose best plan does not depend on their arguments. Planning is most of what a small poll costs.
	PlanOnce bool
	// Guard, if set, takes the place of GuardSQL.
	Guard *Guard

	// firstGuard is the guard's first column in the first transaction.
	firstGuard string
	// direct is the connection, once it has shown that no pooler is in between.
	direct *pgx.Conn
	// settings is forReading, followed by limits.
	settings, limits string
	flush            flushState
}

// Query is one statement for a Querier.
type Query struct {
	SQL string
	// Arguments are text, with "" for NULL.
	Arguments []string
	// List is the text of a long array, which SQL reads through ListSQL. That keeps the array out of the plan.
	List string
	// SameColumnsSQL is set for a query that reads events. It selects false if SQL no longer names the right columns.
	SameColumnsSQL string
	// Binary asks for a binary cursor, since a bytea is twice as long as text.
	Binary bool
	// ManyRows keeps the statement from being prepared. EXECUTE copies its result, which costs more than planning does.
	ManyRows bool
	// Timeout, if set, replaces the session's.
	Timeout time.Duration

	// writes is for a statement with a small result, whose commit must wait for the disk.
	writes bool
}

// Guard is a statement that follows each query in its transaction. It begins with two columns like those of GuardSQL.
type Guard struct {
	SQL       string
	Arguments []string
	// Visit gets the other columns, as text.
	Visit func([][]byte)
}

// GuardSQL returns a value that changes when the server restarts or table $1 is rewritten. It must
// follow the query, which may have waited for a TRUNCATE and holds the lock that keeps out the next.
const GuardSQL = `SELECT concat_ws('/', ` + pgdb.Boot + `, $1::regclass::oid, pg_relation_filenode($1::regclass)), pg_backend_pid()`

// ListSQL is a Query's List, as an array of a type.
func ListSQL(elementType string) string {
	return "(SELECT current_setting('relay.list')::" + elementType + "[])"
}

// Run runs a query in one round trip. It returns ErrChanged unless the database is the one that the first query saw.
// visit, which may be nil, gets each row in the form that binaryRow gives. The values are valid only during the call.
//
// The transaction is one simple-protocol message, which the server reads whole before it takes a lock. With the
// extended protocol the server would lock the table at Bind, and no timeout before Postgres 17 ends its wait for the rest.
func (q *Querier) Run(ctx context.Context, query Query, visit func([][]byte)) error {
	// The margin lets the server's own timeout arrive, which tells a slow server from a dead one.
	const margin = 2 * time.Second
	db := q.Session.DB
	timeout := cmp.Or(query.Timeout, q.Session.Timeout)
	err := db.Do(ctx, timeout+margin, func(ctx context.Context, conn *pgx.Conn) error {
		limits, err := db.Limits(ctx, timeout)
		if err != nil {
			return err
		}
		keepPlans := q.PlanOnce && conn == q.direct && limits.Streams
		steps := q.appendSteps(make([]step, 0, 9), limits, keepPlans, query)
		batch := &pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, len(steps))}
		for _, step := range steps {
			if keepPlans && step.preparable {
				name, err := db.Prepared(ctx, step.sql)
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
		if q.firstGuard != "" && q.firstGuard != guard {
			return ErrChanged
		}
		q.firstGuard = guard
		return nil
	})
	const undefinedColumn = "42703"
	if query.SameColumnsSQL != "" && pgdb.Code(err) == undefinedColumn {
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
func (q *Querier) appendSteps(steps []step, limits pgdb.Limits, keepPlans bool, query Query) []step {
	planning := "force_custom_plan"
	if keepPlans {
		planning = "force_generic_plan"
	}
	if q.limits != limits.Calls {
		q.limits = limits.Calls
		q.settings = forReading + limits.Calls
	}
	begin := pgdb.Begin + " READ ONLY"
	if query.writes {
		begin = pgdb.Begin
	}
	steps = append(steps, step{sql: begin},
		step{sql: q.settings, arguments: []string{strconv.FormatBool(!q.Unsorted), planning, query.List}, preparable: true})
	var held pgdb.Cursor
	switch {
	// EXPLAIN cannot go in a cursor, and its result is small.
	case strings.HasPrefix(query.SQL, "EXPLAIN"):
		steps = append(steps, step{sql: query.SQL, arguments: query.Arguments, result: queryResult})
	case query.writes || limits.Streams && !query.Binary:
		steps = append(steps, step{sql: query.SQL, arguments: query.Arguments, preparable: !query.ManyRows, result: queryResult})
	case limits.Streams:
		steps = append(steps, step{sql: "DECLARE relay_rows BINARY NO SCROLL CURSOR FOR " + query.SQL, arguments: query.Arguments},
			step{sql: "FETCH ALL FROM relay_rows", result: queryResult})
	default:
		held = pgdb.NewCursor(query.SQL, true)
		steps = append(steps, step{sql: held.Declare, arguments: query.Arguments})
		for _, sql := range held.Run {
			steps = append(steps, step{sql: sql})
		}
	}
	guard := step{sql: GuardSQL, arguments: []string{q.Table}, preparable: true, result: guardResult}
	if q.Guard != nil {
		guard.sql = q.Guard.SQL
		guard.arguments = q.Guard.Arguments
	}
	steps = append(steps, guard)
	if query.SameColumnsSQL != "" {
		steps = append(steps, step{sql: query.SameColumnsSQL, preparable: true, result: sameColumnsResult})
		if q.flush.showsLSNs {
			steps = append(steps, step{sql: unflushedSQL, preparable: true, result: unflushedResult})
		}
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
				if visit != nil {
					visit(values)
				}
			case guardResult:
				guard = string(values[0])
				if q.Guard != nil {
					q.Guard.Visit(values[2:])
				}
				// A pooler makes up the process id that it gives a client.
				if string(values[1]) == strconv.FormatUint(uint64(conn.PgConn().PID()), 10) {
					q.direct = conn
				}
			case unflushedResult:
				q.flush.unflushed = string(values[0])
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
