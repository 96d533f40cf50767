package checkup

import (
	"context"

	"github.com/relay/relay/source/postgres/internal/provision"
)

// Outbox checks the triggers, sequences and grants of an outbox, whose name is quoted for SQL.
func (c *Checkup) Outbox(ctx context.Context, table string) {
	c.triggers(ctx, table)
	c.sequences(ctx, table)
	c.openGrants(ctx, table)
}

// openGrants covers relay's own tables, and the outbox unless its name is empty.
func (c *Checkup) openGrants(ctx context.Context, table string) {
	advice, err := provision.OpenGrants(ctx, c.Session, table)
	c.Report.Failed("open_grants", err)
	for _, text := range advice {
		c.Report.Warn("open_grants", "%s", text)
	}
}

func (c *Checkup) triggers(ctx context.Context, table string) {
	c.advise(ctx, "triggers", "no trigger on the outbox notifies", `
		SELECT format('trigger %1$I notifies, which makes all such commits take turns and which relay does not listen to; '
			'unless something else listens, take the NOTIFY out of function %3$s, or if that does nothing else, run DROP TRIGGER %1$I ON %2$s',
			tgname, $1::text, p.oid::regproc)
		FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
		WHERE tgrelid = to_regclass($1) AND tgenabled <> 'D' AND prosrc ~* '\m(pg_)?notify\M' ORDER BY tgname`, table)
}

func (c *Checkup) sequences(ctx context.Context, table string) {
	c.advise(ctx, "sequence", "no sequence of the outbox is running out", `
		SELECT CASE WHEN NOT readable
			THEN format('the user may not read sequence %1$s, so relay cannot tell how many numbers it has left, '
				'and may not notice at once if it is restarted; run GRANT SELECT ON SEQUENCE %1$s TO %2$I', name, current_user)
			ELSE format('sequence %1$s has given out %2$s of its %3$s numbers, after which no event can be written; '
				'make its column a bigint, and run ALTER SEQUENCE %1$s AS bigint NO MAXVALUE',
				name, pg_sequence_last_value(seqrelid), seqmax) END
		FROM pg_depend JOIN pg_sequence ON seqrelid = objid AND classid = 'pg_class'::regclass,
			LATERAL (SELECT seqrelid::regclass::text, has_sequence_privilege(seqrelid, 'SELECT')) s (name, readable)
		WHERE refclassid = 'pg_class'::regclass AND refobjid = to_regclass($1)
			AND CASE WHEN readable THEN pg_sequence_last_value(seqrelid) > seqmax * 0.75 ELSE true END ORDER BY name`, table)
}
