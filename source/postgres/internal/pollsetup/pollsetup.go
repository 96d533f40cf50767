// Package pollsetup has what `relay init`, `relay teardown` and `relay doctor` do for a polling source, with any kind of progress.
package pollsetup

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/catalog"
	"github.com/relay/relay/source/postgres/internal/checkup"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/provision"
	"github.com/relay/relay/source/postgres/internal/retention"
	"github.com/relay/relay/source/postgres/internal/slot"
)

// Steps has the parts that differ between the kinds of progress.
type Steps struct {
	Outbox *outbox.Outbox
	// ConsumedBy is as in relay.SourceFeatures.
	ConsumedBy          string
	ConnectionsPerRoute int
	// Privileges are those that `relay init` names if the user lacks them on a table that exists.
	Privileges []string
	// NewTableSQL runs only on a table that Setup creates.
	NewTableSQL []string
	// CheckTable returns what would make SetUpTable fail, and changes nothing. hasState is set if the schema "relay" exists.
	CheckTable func(ctx context.Context, table catalog.Table, hasState bool, routes []string) error
	// SetUpTable registers the routes, once the table and the schema exist.
	SetUpTable func(ctx context.Context, table catalog.Table, routes []string) (advice []string, err error)
	// Diagnose adds the table's checks to a report of `relay doctor`.
	Diagnose func(ctx context.Context, c *checkup.Checkup, table catalog.Table, routes []string)
}

var _ relay.Provisioner = Steps{}

// Features returns those that all polling sources have.
func (p Steps) Features() relay.SourceFeatures {
	o := p.Outbox
	return relay.SourceFeatures{
		Provisioner:   p,
		Check:         p.check,
		Orphans:       p.slots().OrphansOfPolling,
		Redact:        o.Redact,
		MappingID:     o.Spec.Mapping.ID(),
		Shape:         o.Spec.Mapping.EventShape(),
		TableShape:    o.TableShape,
		OutboxColumns: o.Columns,
		ConsumedBy:    p.ConsumedBy,
	}
}

// slots finds what a route left behind when it read the WAL.
func (p Steps) slots() slot.Registry {
	return slot.Registry{Connection: p.Outbox.Connection, Timeout: p.Outbox.Limits.Timeout}
}

func (p Steps) schemaSQL() string { return provision.SchemaSQL(p.Outbox.Spec, p.NewTableSQL...) }

// SetupSQL implements relay.Provisioner.
func (p Steps) SetupSQL([]string) string { return p.schemaSQL() + p.Outbox.Spec.RecordColumnsSQL() }

// CheckSetup implements relay.Provisioner.
func (p Steps) CheckSetup(ctx context.Context, routes []string, survey *relay.Survey) error {
	o := p.Outbox
	session := o.NewSession()
	defer session.DB.Close()
	readers := provision.Readers{Routes: routes, ConsumedBy: p.ConsumedBy}
	err := provision.CheckOutbox(ctx, session, o.Spec, readers, survey, func(found provision.Location) error {
		table, err := o.Describe(ctx, session)
		if err != nil {
			return err
		}
		return p.CheckTable(ctx, table, found.HasState, routes)
	})
	if !provision.CanContinue(err) {
		return err
	}
	needs := provision.Needs{Tables: []catalog.Name{o.Spec.Name}, CreatesTable: !o.Spec.Mapping.Foreign(), Privileges: p.Privileges}
	return needs.Explain(ctx, session, err, pgdb.TryMigration(ctx, o.Connection, p.schemaSQL()+retention.TryHoldsSQL))
}

// Setup implements relay.Provisioner.
func (p Steps) Setup(ctx context.Context, routes []string) (advice []string, err error) {
	if err := pgdb.Migrate(ctx, p.Outbox.Connection, p.schemaSQL()); err != nil {
		return nil, err
	}
	err = p.Outbox.WithTable(ctx, func(table catalog.Table) (err error) {
		advice, err = p.SetUpTable(ctx, table, routes)
		return err
	})
	return advice, err
}

// PlanTeardown implements relay.Provisioner.
func (p Steps) PlanTeardown(ctx context.Context, names []string) (relay.TeardownPlan, error) {
	return p.slots().PlanTeardown(ctx, names)
}

// Teardown implements relay.Provisioner.
func (p Steps) Teardown(ctx context.Context, name string) (bool, error) {
	dropped, err := p.slots().Teardown(ctx, name)
	if err != nil {
		return false, err
	}
	held, err := p.Outbox.Release(ctx, name)
	return held || dropped, err
}

func (p Steps) check(ctx context.Context, report *relay.Report, usage relay.Usage) {
	c := &checkup.Checkup{Report: report, Session: p.Outbox.NewSession(), Slots: p.slots()}
	defer c.Session.DB.Close()
	if !c.Server(ctx, p.ConnectionsPerRoute*len(usage.Routes)) {
		return
	}
	c.State(ctx, usage)
	if c.Locked(ctx, p.Outbox.Spec.Name.SQL()) {
		return
	}
	table, err := catalog.Describe(ctx, c.Session.DB, p.Outbox.Spec, p.Outbox.Limits.Timeout)
	if !c.Report.Failed("table", err) {
		p.Diagnose(ctx, c, table, usage.Routes)
	}
}
