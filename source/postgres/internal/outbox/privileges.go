package outbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// SetupNeeds is what `relay init` does for one source, as far as that takes privileges.
type SetupNeeds struct {
	Tables []Name
	// CreatesTable is set if a missing table would be created.
	CreatesTable bool
	// Publishes is set if a publication would be created for the tables.
	Publishes bool
	// Privileges are those that the user must have on a table that exists.
	Privileges []string
}

// missingPrivilegesSQL takes SetupNeeds: the tables' quoted names, their schemas if given, and the other fields.
const missingPrivilegesSQL = `
	WITH listed AS (
		SELECT c.oid AS id, relowner AS owner, format('%I.%I', nspname, coalesce(relname, '')) AS name, n.oid AS schema, nspname
		FROM unnest($1::text[], $2::text[]) given (name, schema)
			JOIN LATERAL (SELECT CASE WHEN given.schema = '' THEN true ELSE EXISTS (
				SELECT FROM pg_namespace WHERE nspname = given.schema AND has_schema_privilege(oid, 'USAGE')) END) u (usable) ON true
			LEFT JOIN pg_class c ON c.oid = CASE WHEN usable THEN to_regclass(given.name) END
			JOIN pg_namespace n ON CASE WHEN c.oid IS NOT NULL THEN n.oid = relnamespace
				ELSE nspname = coalesce(nullif(given.schema, ''), (array_remove(current_schemas(false)::text[], 'relay'))[1], 'public') END
	)
	SELECT format('user %1$I lacks %2$s, which %3$s needs; run GRANT %2$s TO %1$I', current_user, privilege, purpose) FROM (
		SELECT format('CREATE ON DATABASE %I', current_database()), CASE WHEN $4::bool THEN 'creating a publication' ELSE 'creating schema relay' END
		WHERE ($4::bool OR to_regnamespace('relay') IS NULL) AND NOT has_database_privilege(current_database(), 'CREATE')
		UNION
		SELECT format('USAGE ON SCHEMA %I', nspname), 'using its tables' FROM pg_namespace
		WHERE (nspname = 'relay' OR oid IN (SELECT schema FROM listed)) AND NOT has_schema_privilege(oid, 'USAGE')
		UNION
		SELECT format('CREATE ON SCHEMA %I', nspname), 'creating the outbox' FROM listed
		WHERE $3::bool AND id IS NULL AND has_schema_privilege(schema, 'USAGE') AND NOT has_schema_privilege(schema, 'CREATE')
		UNION
		SELECT 'SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay', 'storing checkpoints' FROM pg_class
		WHERE relnamespace = to_regnamespace('relay') AND relname IN ('boot', 'holds', 'horizons') AND NOT (has_table_privilege(oid, 'SELECT') AND has_table_privilege(oid, 'INSERT'))
		UNION
		SELECT wanted || ' ON ' || name, 'the source''s progress' FROM listed, unnest($5::text[]) wanted
		WHERE NOT CASE wanted WHEN 'DELETE' THEN has_table_privilege(id, wanted) ELSE has_any_column_privilege(id, wanted) END
	) missing (privilege, purpose)
	UNION ALL
	SELECT format('user %1$I does not own table %2$s, which publishing it needs; run relay init as %3$s, or run GRANT %3$s TO %1$I', current_user, name, owner::regrole)
	FROM listed WHERE $4::bool AND NOT pg_has_role(owner, 'USAGE')
	ORDER BY 1`

// Explain joins the faults that `relay init` has found. Postgres stops at the first missing
// privilege, so if there is any fault, Explain lists all the missing ones in place of that error.
func (n SetupNeeds) Explain(ctx context.Context, db *pgdb.DB, timeout time.Duration, faults ...error) error {
	if errors.Join(faults...) == nil {
		return nil
	}
	names, schemas := make([]string, len(n.Tables)), make([]string, len(n.Tables))
	for i, table := range n.Tables {
		if names[i] = table.SQL(); len(table) == 2 {
			schemas[i] = table[0]
		}
	}
	missing, err := queryTexts(ctx, db, timeout, missingPrivilegesSQL, names, schemas, n.CreatesTable, n.Publishes, n.Privileges)
	if err != nil || len(missing) == 0 {
		return errors.Join(faults...) // The faults matter more than a failure to explain them.
	}
	faults = slices.DeleteFunc(faults, func(fault error) bool {
		return pgdb.Code(fault) == "42501" && !strings.Contains(fault.Error(), "\n")
	})
	for _, text := range missing {
		faults = append(faults, relay.Misconfigured.Wrap(fmt.Errorf("permission denied: %s", text)))
	}
	return errors.Join(faults...)
}

// CanGoOn reports whether further checks can follow one with this result. They cannot if the database did not answer.
func CanGoOn(err error) bool {
	return err == nil || relay.ResultOf(err).Outcome == relay.Misconfigured && !strings.HasPrefix(err.Error(), "cannot connect")
}
