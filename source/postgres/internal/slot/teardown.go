package slot

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// MayReplicateSQL is true if the user may create and drop replication slots.
const MayReplicateSQL = `(
	SELECT bool_or(rolname = current_user AND (rolsuper OR rolreplication) OR rolname = 'rds_replication' AND pg_has_role(oid, 'MEMBER'))
	FROM pg_roles WHERE rolname IN (current_user, 'rds_replication'))`

// ownership is the slot and the publication of one route, saved checkpoint or replay.
type ownership struct {
	// name is that of both, whether or not they exist.
	name string
	slot State
	// owner is the publication's, quoted for SQL, or "" if there is no publication.
	owner   string
	isOwner bool
	// hasDeletes is set if the DeletesPublication exists.
	hasDeletes bool
}

func (r Registry) readOwnership(ctx context.Context, conn *pgx.Conn, route string) (found ownership, err error) {
	err = conn.QueryRow(ctx, `
		SELECT name, coalesce(pubowner::regrole::text, ''), coalesce(pg_has_role(pubowner, 'USAGE'), false)
		FROM coalesce((SELECT slot FROM relay.slots WHERE route = $1), $2) name LEFT JOIN pg_publication ON pubname = name`,
		route, r.Name(route)).Scan(&found.name, &found.owner, &found.isOwner)
	if err != nil {
		return found, err
	}
	if err := conn.QueryRow(ctx, PublicationExistsSQL, DeletesPublication(found.name)).Scan(&found.hasDeletes); err != nil {
		return found, err
	}
	found.slot, err = Read(ctx, conn, found.name)
	return found, err
}

// teardownUser is the user who would run a teardown.
type teardownUser struct {
	// name is quoted for SQL.
	name         string
	mayReplicate bool
	// denied lists the tables of schema relay that the user may not change.
	denied []string
}

// PlanTeardown is relay.Provisioner's. It covers the holds and the stored state too, which are in the same database.
func (r Registry) PlanTeardown(ctx context.Context, names []string) (plan relay.TeardownPlan, err error) {
	db := pgdb.New(r.Connection)
	defer db.Close()
	var user teardownUser
	var outboxes []string
	err = db.Do(ctx, r.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `
			SELECT concat_ws('/', (SELECT system_identifier FROM pg_control_system()), extract(epoch FROM pg_postmaster_start_time()),
					current_database()),
				quote_ident(current_user), `+MayReplicateSQL+`,
				ARRAY(SELECT DISTINCT relname::text FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) wanted
					WHERE relnamespace = 'relay'::regnamespace AND relname IN ('routes', 'parked', 'holds', 'slots', 'boot')
						AND NOT has_table_privilege(oid, wanted) ORDER BY 1),
				ARRAY(SELECT DISTINCT outbox FROM relay.holds
					WHERE route = ANY ($1::text[]) AND outbox <> '' OR split_part(route, '@.table-', 1) = ANY ($1::text[]) AND outbox LIKE '%.%'
					ORDER BY 1)`, names).
			Scan(&plan.Store, &user.name, &user.mayReplicate, &user.denied, &outboxes)
	})
	if err != nil {
		return plan, err
	}
	if len(user.denied) > 0 {
		plan.Refusal = fmt.Errorf("user %[1]s lacks privileges on these tables of schema relay: %[2]s; "+
			"run `GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO %[1]s`", user.name, strings.Join(user.denied, ", "))
	}
	for _, name := range names {
		var found ownership
		err := db.Do(ctx, r.Timeout, func(ctx context.Context, conn *pgx.Conn) (err error) {
			found, err = r.readOwnership(ctx, conn, name)
			return err
		})
		if err != nil {
			return plan, err
		}
		if found.slot.Exists {
			plan.Objects = append(plan.Objects, relay.Object{Kind: "replication slot", Name: found.name})
			plan.WALBytes = max(plan.WALBytes, found.slot.Retained)
		}
		if found.slot.Reader != 0 {
			plan.InUse = found.slot.inUseError()
		}
		if found.owner != "" {
			plan.Objects = append(plan.Objects, relay.Object{Kind: "publication", Name: found.name})
		}
		if found.hasDeletes {
			plan.Objects = append(plan.Objects, relay.Object{Kind: "publication", Name: DeletesPublication(found.name)})
		}
		if plan.Refusal == nil {
			plan.Refusal = user.refusal(found)
		}
	}
	for _, outbox := range outboxes {
		plan.Objects = append(plan.Objects, relay.Object{Kind: "retention hold", Name: "on " + outbox})
	}
	return plan, nil
}

func (u teardownUser) refusal(found ownership) error {
	var refusals []error
	if found.slot.Exists && !u.mayReplicate {
		refusals = append(refusals, fmt.Errorf("user %[1]s may not drop replication slot %[2]s; run this as a user with REPLICATION, "+
			"or run `ALTER ROLE %[1]s REPLICATION` (RDS and Aurora: GRANT rds_replication TO %[1]s)", u.name, found.name))
	}
	if found.owner != "" && !found.isOwner {
		refusal := fmt.Errorf("user %s may not drop publication %s, which %s owns; run this as the user who ran `relay init`",
			u.name, found.name, found.owner)
		if found.slot.Exists && u.mayReplicate {
			refusal = fmt.Errorf("%w. To free the disk before that, and give up the events that the route has not sent, "+
				"stop the route and run `SELECT pg_drop_replication_slot('%s')`", refusal, Bare(found.name))
		}
		refusals = append(refusals, refusal)
	}
	return errors.Join(refusals...)
}

// Teardown drops a route's slot and publication, and reports whether it had either. It drops neither if it cannot drop both.
func (r Registry) Teardown(ctx context.Context, route string) (bool, error) {
	db := pgdb.New(r.Connection)
	defer db.Close()
	var found ownership
	err := db.Do(ctx, 2*r.Timeout, func(ctx context.Context, conn *pgx.Conn) (err error) {
		if found, err = r.readOwnership(ctx, conn, route); err == nil {
			found.slot, err = AwaitFree(ctx, conn, found.name, r.Timeout)
		}
		return err
	})
	if err != nil {
		return false, err
	}
	err = db.Transact(ctx, r.Timeout, func(batch *pgx.Batch) {
		if found.owner != "" || found.hasDeletes {
			batch.Queue("DROP PUBLICATION IF EXISTS " + pgx.Identifier{found.name}.Sanitize() + ", " +
				pgx.Identifier{DeletesPublication(found.name)}.Sanitize())
		}
		batch.Queue("DELETE FROM relay.slots WHERE route = $1", route)
		// A rollback does not bring a slot back, so the slot goes last.
		if found.slot.Exists {
			batch.Queue("SELECT pg_drop_replication_slot($1)", found.name)
		}
	})
	return found.slot.Exists || found.owner != "", err
}
