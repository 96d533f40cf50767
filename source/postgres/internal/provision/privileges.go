package provision

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// Needs is what `relay init` does for one source, as far as that takes privileges.
type Needs struct {
	Tables []catalog.Name
	// CreatesTable is set if a missing table would be created.
	CreatesTable bool
	// Publishes is set if a publication would be created for the tables.
	Publishes bool
	// Privileges are those that the user must have on a table that exists.
	Privileges []string
}

// missingPrivilegesSQL takes Needs: the tables' quoted names, their schemas if given, and the other fields.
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
		SELECT format('CREATE ON DATABASE %I', current_database()),
			CASE WHEN $4::bool THEN 'creating a publication' ELSE 'creating schema relay' END
		WHERE ($4::bool OR to_regnamespace('relay') IS NULL) AND NOT has_database_privilege(current_database(), 'CREATE')
		UNION
		SELECT format('USAGE ON SCHEMA %I', nspname), 'using its tables' FROM pg_namespace
		WHERE (nspname = 'relay' OR oid IN (SELECT schema FROM listed)) AND NOT has_schema_privilege(oid, 'USAGE')
		UNION
		SELECT format('CREATE ON SCHEMA %I', nspname), 'creating the outbox' FROM listed
		WHERE $3::bool AND id IS NULL AND has_schema_privilege(schema, 'USAGE') AND NOT has_schema_privilege(schema, 'CREATE')
		UNION
		SELECT 'SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay', 'storing checkpoints' FROM pg_class
		WHERE relnamespace = to_regnamespace('relay') AND relname IN ('boot', 'holds', 'horizons')
			AND NOT (has_table_privilege(oid, 'SELECT') AND has_table_privilege(oid, 'INSERT'))
		UNION
		SELECT wanted || ' ON ' || name, 'the source''s progress' FROM listed, unnest($5::text[]) wanted
		WHERE NOT CASE wanted WHEN 'DELETE' THEN has_table_privilege(id, wanted) ELSE has_any_column_privilege(id, wanted) END
	) missing (privilege, purpose)
	UNION ALL
	SELECT format('user %1$I does not own table %2$s, which publishing it needs; run relay init as %3$s, or run GRANT %3$s TO %1$I',
		current_user, name, owner::regrole)
	FROM listed WHERE $4::bool AND NOT pg_has_role(owner, 'USAGE')
	ORDER BY 1`

// Explain joins the failures that `relay init` has found. Postgres stops at the first missing
// privilege, so if there is any failure, Explain lists all the missing ones in place of that error.
func (n Needs) Explain(ctx context.Context, session pgquery.Session, failures ...error) error {
	if errors.Join(failures...) == nil {
		return nil
	}
	names, schemas := make([]string, len(n.Tables)), make([]string, len(n.Tables))
	for i, table := range n.Tables {
		names[i] = table.SQL()
		schemas[i] = schemaOf(table)
	}
	missing, err := session.Texts(ctx, missingPrivilegesSQL, names, schemas, n.CreatesTable, n.Publishes, n.Privileges)
	if err != nil || len(missing) == 0 {
		return errors.Join(failures...) // The failures matter more than a failure to explain them.
	}
	failures = slices.DeleteFunc(failures, func(failure error) bool {
		return pgdb.Code(failure) == "42501" && !strings.Contains(failure.Error(), "\n")
	})
	for _, text := range missing {
		failures = append(failures, relay.Misconfigured.Wrap(fmt.Errorf("permission denied: %s", text)))
	}
	return errors.Join(failures...)
}

// CanContinue reports whether further checks can follow one with this result. They cannot if the database did not answer.
func CanContinue(err error) bool {
	return err == nil || relay.ResultOf(err).Outcome == relay.Misconfigured && !pgdb.IsConnectError(err)
}

// openGrantsSQL covers the outbox $1, its partitions and relay's own tables, with grants on single columns too.
// A grant has no effect without USAGE on the schema. Row security decides for itself what each role may do.
const openGrantsSQL = `
	SELECT format('%2$s may read or write %1$s with no row security, so an outsider could %3$s; '
		'grant the privileges to the roles that need them, and then run REVOKE ALL ON %1$s FROM %2$s',
		string_agg(DISTINCT name, ', '), string_agg(DISTINCT role, ', '),
		CASE WHEN is_outbox THEN 'read events or insert some for relay to publish' ELSE 'read parked events or move checkpoints' END)
	FROM (
		SELECT format('%I.%I', nspname, relname) AS name, ` + pgdb.GranteeSQL + ` AS role, is_outbox
		FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
			LATERAL (SELECT coalesce(c.oid = to_regclass($1) OR c.oid IN (SELECT relid FROM pg_partition_tree(to_regclass($1))), false))
				o (is_outbox),
			LATERAL (SELECT relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped) a (acl), aclexplode(acl)
		WHERE (is_outbox OR nspname = 'relay') AND relkind IN ('r', 'p') AND NOT relrowsecurity AND grantee <> relowner
			AND privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE', 'TRUNCATE') AND ` + pgdb.OpenGranteeSQL + `
			AND has_schema_privilege(CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END, n.oid, 'USAGE')
	) grants GROUP BY is_outbox ORDER BY is_outbox DESC`

// withheldGrantsSQL tells of the default privileges that `relay init` will revoke from the new outbox $1.
const withheldGrantsSQL = `
	SELECT format('relay revoked what default privileges gave %2$s on the new table %1$s, '
		'since an outsider could otherwise read or insert events; '
		'if the application writes events with those privileges, run GRANT INSERT ON %1$s TO its role, '
		'or write them in a SECURITY DEFINER function',
		$1::text, string_agg(DISTINCT ` + pgdb.GranteeSQL + `, ', '))
	FROM pg_default_acl, aclexplode(defaclacl)
	WHERE pg_get_userbyid(defaclrole) = current_user AND defaclobjtype = 'r' AND grantee <> defaclrole AND ` + pgdb.OpenGranteeSQL + `
		AND (defaclnamespace = 0 OR defaclnamespace IN (SELECT oid FROM pg_namespace WHERE nspname = (parse_ident($1))[1]))
	HAVING count(*) > 0`

// OpenGrants warns of privileges that PUBLIC, anon or authenticated have on relay's own
// tables, and on an outbox. The outbox is quoted for SQL, or empty if there is none.
func OpenGrants(ctx context.Context, session pgquery.Session, table string) ([]string, error) {
	var name *string
	if table != "" {
		name = &table
	}
	return session.Texts(ctx, openGrantsSQL, name)
}
