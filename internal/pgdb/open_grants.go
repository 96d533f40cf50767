package pgdb

// OpenGranteeSQL is the condition that a row of aclexplode is for a role that outsiders can act as:
// PUBLIC, or a role that Supabase's API gives to whoever has the public key or has signed up.
const OpenGranteeSQL = `(grantee = 0 OR grantee IN (SELECT oid FROM pg_roles WHERE rolname IN ('anon', 'authenticated')))`

// GranteeSQL is the role of a row of aclexplode, as REVOKE takes it.
const GranteeSQL = `CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END`

// RevokeOpenGrantsSQL is a PL/pgSQL block that follows the creation of tables, which the query lists by OID.
// It revokes what default privileges gave to open roles on those tables and their sequences. Other roles keep theirs.
func RevokeOpenGrantsSQL(tables string) string {
	return `-- Default privileges must not open a new table to PUBLIC, anon or authenticated.
DECLARE revocation text; BEGIN
FOR revocation IN
  WITH created (id) AS (` + tables + `)
  SELECT DISTINCT concat('REVOKE ALL ON ', c.oid::regclass, ' FROM ', ` + GranteeSQL + `)
  FROM pg_class c, aclexplode(relacl)
  WHERE (c.oid IN (TABLE created) OR relkind = 'S' AND c.oid IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refobjid IN (TABLE created)))
    AND grantee <> relowner AND ` + OpenGranteeSQL + `
LOOP
  EXECUTE revocation;
END LOOP;
END;`
}
