package outbox

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
)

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
			LATERAL (SELECT coalesce(c.oid = to_regclass($1) OR c.oid IN (SELECT relid FROM pg_partition_tree(to_regclass($1))), false)) o (is_outbox),
			LATERAL (SELECT relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped) a (acl), aclexplode(acl)
		WHERE (is_outbox OR nspname = 'relay') AND relkind IN ('r', 'p') AND NOT relrowsecurity AND grantee <> relowner
			AND privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE', 'TRUNCATE') AND ` + pgdb.OpenGranteeSQL + `
			AND has_schema_privilege(CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END, n.oid, 'USAGE')
	) grants GROUP BY is_outbox ORDER BY is_outbox DESC`

// withheldGrantsSQL tells of the default privileges that `relay init` will revoke from the new outbox $1.
const withheldGrantsSQL = `
	SELECT format('relay revoked what default privileges gave %2$s on the new table %1$s, since an outsider could otherwise read or insert events; '
		'if the application writes events with those privileges, run GRANT INSERT ON %1$s TO its role, or write them in a SECURITY DEFINER function',
		$1::text, string_agg(DISTINCT ` + pgdb.GranteeSQL + `, ', '))
	FROM pg_default_acl, aclexplode(defaclacl)
	WHERE pg_get_userbyid(defaclrole) = current_user AND defaclobjtype = 'r' AND grantee <> defaclrole AND ` + pgdb.OpenGranteeSQL + `
		AND (defaclnamespace = 0 OR defaclnamespace IN (SELECT oid FROM pg_namespace WHERE nspname = (parse_ident($1))[1]))
	HAVING count(*) > 0`

// OpenGrants warns of privileges that PUBLIC, anon or authenticated have on relay's own
// tables, and on an outbox. The outbox is quoted for SQL, or empty if there is none.
func OpenGrants(ctx context.Context, db *pgdb.DB, timeout time.Duration, table string) ([]string, error) {
	var name *string
	if table != "" {
		name = &table
	}
	return queryTexts(ctx, db, timeout, openGrantsSQL, name)
}

func queryTexts(ctx context.Context, db *pgdb.DB, timeout time.Duration, sql string, arguments ...any) (texts []string, err error) {
	err = db.Do(ctx, timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT ARRAY("+sql+")::text[]", arguments...).Scan(&texts)
	})
	return texts, err
}
