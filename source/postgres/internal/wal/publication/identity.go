package publication

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/slot"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/position"
	"github.com/relay/relay/source/postgres/internal/wal/server"
)

// Postgres fails an UPDATE or a DELETE if a publication has the table and cannot send its replica identity.
// `relay init` refuses such a table, but DDL or an upgrade can break a table that is published already.

// identityProblemsSQL locks no table, so that it does not wait for a migration. It therefore walks pg_inherits itself.
const identityProblemsSQL = `
	WITH RECURSIVE publication AS (
		SELECT oid, to_jsonb(p)->>'pubgencols' AS gencols FROM pg_publication p WHERE pubname = $1 AND (pubupdate OR pubdelete)),
	published (id) AS (
		SELECT prrelid FROM pg_publication_rel JOIN publication ON prpubid = publication.oid
		UNION SELECT inhrelid FROM published JOIN pg_inherits ON inhparent = id JOIN pg_class ON oid = inhrelid WHERE relispartition)
	SELECT $1::text, c.oid::regclass::text, coalesce(quote_ident(attname), ''), coalesce(attgenerated = 'v', false), gencols IS NULL
	FROM publication, published JOIN pg_class c ON c.oid = id
	LEFT JOIN pg_index ON indrelid = id AND indisvalid AND indimmediate
		AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
	LEFT JOIN pg_attribute ON attrelid = id AND attgenerated <> '' AND NOT attisdropped
		AND (relreplident = 'f' OR attnum = ANY (indkey[0:indnkeyatts - 1]))
	WHERE relkind = 'r'
		AND (relreplident <> 'f' AND indrelid IS NULL OR attgenerated = 'v' OR attgenerated = 's' AND gencols IS DISTINCT FROM 's')
	ORDER BY 2, attnum`

// IdentityProblem is a published table or partition whose replica identity Postgres cannot send.
type IdentityProblem struct {
	Publication string
	// Column is a generated column in the identity, or "" if there is no identity. Both names are quoted for SQL.
	Table, Column string
	Virtual       bool
	Before18      bool
}

// IdentityProblems looks at whichever of a slot's publications has deletes.
func IdentityProblems(ctx context.Context, conn *server.Conn, slotName string) ([]IdentityProblem, error) {
	name := slotName
	if conn.Config.Capture == config.Outbox {
		name = slot.DeletesPublication(slotName)
	}
	problems, err := pgquery.Structs[IdentityProblem](ctx, conn.Session, identityProblemsSQL, name)
	return slices.CompactFunc(problems, func(a, b IdentityProblem) bool { return a.Table == b.Table && a.Virtual == b.Virtual }), err
}

// BlocksWrites is false for a problem that will block writes only after an upgrade.
func (p IdentityProblem) BlocksWrites() bool { return p.Column == "" || !p.Before18 }

// String has the form "problem; fix".
func (p IdentityProblem) String() string {
	blocked := fmt.Sprintf("Postgres fails the application's updates and deletes on table %s, because publication %s has it and ",
		p.Table, p.Publication)
	switch {
	case p.Column == "":
		return blocked + fmt.Sprintf("it has no replica identity; "+
			"give it a primary key and REPLICA IDENTITY DEFAULT, or run ALTER TABLE %s REPLICA IDENTITY FULL", p.Table)
	case p.Virtual:
		return blocked + fmt.Sprintf("cannot send the virtual column %s of its replica identity; drop the column, make it a stored one, "+
			"or give the table a primary key and run ALTER TABLE %s REPLICA IDENTITY DEFAULT", p.Column, p.Table)
	case p.Before18:
		return fmt.Sprintf("table %s has the generated column %s in its replica identity, "+
			"so after an upgrade to Postgres 18 its updates and deletes fail until publication %s is repaired; "+
			"after pg_upgrade, run `relay init` before the application starts", p.Table, p.Column, p.Publication)
	}
	return blocked + fmt.Sprintf("does not send the generated column %s of its replica identity; "+
		"run `relay init` as the publication's owner", p.Column)
}

// PublishGenerated repairs a publication that leaves out stored generated columns, as an upgrade to Postgres 18 leaves it.
// It returns the publication's row before and after, or zero values if there was nothing to repair or the user is not the owner.
func PublishGenerated(ctx context.Context, conn *server.Conn, name string) (before, after position.PublicationRow, err error) {
	const rowSQL = "SELECT xmin::text::bigint, pubowner FROM pg_publication WHERE pubname = $1"
	const repairable = " AND pubupdate AND pubgencols <> 's' AND pg_has_role(pubowner, 'USAGE')"
	found, err := pgquery.Structs[position.PublicationRow](ctx, conn.Session, rowSQL+repairable, name)
	if err != nil || len(found) == 0 {
		return before, after, err
	}
	err = conn.Do(ctx, func(ctx context.Context, raw *pgx.Conn) error {
		batch := &pgx.Batch{}
		batch.Queue(pgdb.Begin)
		batch.Queue("ALTER PUBLICATION " + pgx.Identifier{name}.Sanitize() + " SET (publish_generated_columns = stored)")
		batch.Queue(rowSQL, name).QueryRow(pgquery.Into(&after.Xmin, &after.Owner))
		batch.Queue("COMMIT")
		return raw.SendBatch(ctx, batch).Close()
	})
	return found[0], after, err
}
