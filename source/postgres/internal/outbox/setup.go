package outbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// TryHoldsSQL changes nothing, and fails if the user may not register holds.
const TryHoldsSQL = `
	INSERT INTO relay.holds SELECT * FROM relay.holds WHERE false;
	INSERT INTO relay.horizons SELECT * FROM relay.horizons WHERE false;
`

// Location is where a table is, or where `relay init` would create it.
type Location struct {
	// Name is schema-qualified and quoted. Resource names the server and the database too.
	Name, Resource string
	Exists         bool
	// HasState is set if the database has relay's own tables.
	HasState bool
}

// Locate works before `relay init` has run.
func (n Name) Locate(ctx context.Context, db *pgdb.DB, timeout time.Duration) (found Location, err error) {
	var schema string
	if len(n) == 2 {
		schema = n[0]
	}
	err = db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT name, concat_ws('/', (SELECT system_identifier FROM pg_control_system()), extract(epoch FROM pg_postmaster_start_time()), current_database(), name),
				to_regclass($1) IS NOT NULL, EXISTS (SELECT FROM pg_tables WHERE schemaname = 'relay' AND tablename = 'holds')
			FROM format('%I.%I', coalesce((SELECT nspname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)),
				nullif($2, ''), (array_remove(current_schemas(false)::text[], 'relay'))[1], 'public'), $3::text) name`,
			n.SQL(), schema, n[len(n)-1]).Scan(&found.Name, &found.Resource, &found.Exists, &found.HasState)
	})
	return found, err
}

// Readers are the routes of one pipeline that `relay init` is to register on an outbox.
type Readers struct {
	Routes []string
	// ConsumedBy is the setting by which they delete or mark the rows, if they do.
	ConsumedBy string
}

// CheckSetup is the part of `relay init`'s checks that all readers of an outbox share. It changes
// nothing. It calls inspect unless the table is missing and will be created, in relay's own shape.
func (s Spec) CheckSetup(ctx context.Context, db *pgdb.DB, timeout time.Duration, readers Readers, survey *relay.Survey, inspect func(Location) error) error {
	found, err := s.Name.Locate(ctx, db, timeout)
	if err != nil {
		return err
	}
	demand := relay.Demand{Resource: found.Resource, Wanted: len(readers.Routes)}
	if readers.ConsumedBy != "" {
		demand.Check = func(wanted int) error {
			if wanted == 1 {
				return nil
			}
			return fmt.Errorf("%d routes of this config read table %s, but with `%s` it can serve only one; use `progress: cursor` or type postgres-wal for all of them",
				wanted, found.Name, readers.ConsumedBy)
		}
	}
	survey.Add(demand)
	open, err := OpenGrants(ctx, db, timeout, found.Name)
	if survey.Advise(open...); err != nil {
		return err
	}
	if !found.Exists && (!s.Foreign() || survey.Planned(found.Resource)) {
		survey.Plan(found.Resource)
		withheld, err := queryTexts(ctx, db, timeout, withheldGrantsSQL, found.Name)
		survey.Advise(withheld...)
		return err
	}
	if err = inspect(found); !CanGoOn(err) || !found.HasState {
		return err
	}
	return errors.Join(err, found.refuseToHaltConsumer(ctx, db, timeout, readers.Routes))
}

// refuseToHaltConsumer protects a running route that deletes or marks the table's rows. It halts as soon as another route holds them.
func (l Location) refuseToHaltConsumer(ctx context.Context, db *pgdb.DB, timeout time.Duration, routes []string) error {
	var consumer *string
	err := db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT min(route) FROM relay.holds JOIN relay.routes USING (route)
			WHERE outbox = $1 AND position->>'progress' IS NOT NULL AND expires_at > clock_timestamp()
				AND EXISTS (SELECT unnest($2::text[]) EXCEPT SELECT route FROM relay.holds WHERE outbox = $1)`, l.Name, routes).Scan(&consumer)
	})
	if err != nil || consumer == nil {
		return err
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("route %s is running and deletes or marks the rows of table %s, so it would halt if another route read them too; "+
		"stop that route first, or change it to `progress: cursor` or type postgres-wal", db.RouteName(ctx, timeout, *consumer), l.Name))
}
