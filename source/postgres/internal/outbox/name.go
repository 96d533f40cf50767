// Package outbox knows the outbox table: its name, its shape, and how its rows become events.
package outbox

import (
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/pgname"
)

// Name is a table's name, with its schema if one was given.
type Name pgx.Identifier

// ParseName reads "table" or "schema.table".
func ParseName(text string) (Name, error) {
	name, err := pgname.Parse(text)
	return Name(name), err
}

// SQL is the name, quoted for use in a statement.
func (n Name) SQL() string { return pgx.Identifier(n).Sanitize() }

// createSQL makes the table unless it exists. It never alters one that does.
func (n Name) createSQL(further []string) string {
	// For a user named relay, "$user" would put the table in relay's own schema.
	place := `PERFORM set_config('search_path', (SELECT string_agg(quote_ident(s), ',') FROM unnest(current_schemas(false)) s WHERE s <> 'relay'), true);`
	if len(n) == 2 {
		schema := n[:1].SQL()
		missing := "RAISE USING MESSAGE = " + Literal(fmt.Sprintf("schema %[1]s does not exist, and relay creates none for an outbox; "+
			"correct the source's table, in exact letter case, or run CREATE SCHEMA %[1]s", schema))
		if n[0] == "relay" {
			missing = "CREATE SCHEMA relay"
		}
		place = fmt.Sprintf("IF to_regnamespace(%s) IS NULL THEN %s; END IF;", Literal(schema), missing)
	}
	return fmt.Sprintf(`DO $relay$ BEGIN
IF to_regclass(%[2]s) IS NOT NULL THEN RETURN; END IF;
%[3]s

CREATE TABLE %[1]s (
  seq            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  id             uuid        NOT NULL DEFAULT gen_random_uuid(),
  aggregate_type text        NOT NULL,
  aggregate_id   text        NOT NULL,
  event_type     text        NOT NULL,
  payload        jsonb,
  headers        jsonb,
  created_at     timestamptz NOT NULL DEFAULT clock_timestamp(),
  txid           xid8        NOT NULL DEFAULT pg_current_xact_id()
);
CREATE INDEX ON %[1]s (txid);
COMMENT ON TABLE %[1]s IS '`+madeByInit+`';
%[5]s
%[4]s
`, n.SQL(), Literal(n.SQL()), place, strings.Join(append(further, "END $relay$;"), "\n"),
		pgdb.RevokeOpenGrantsSQL("SELECT to_regclass("+Literal(n.SQL())+")::oid"))
}
