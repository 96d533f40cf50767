package slot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/positions"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

// idleSlot is a slot of relay's in this database that no process is reading.
type idleSlot struct {
	Name string
	// Owner is the slot's route in relay.slots, or "". OwnerName is what commands call that route.
	Owner, OwnerName string
	// Retained is an amount of WAL, with its unit.
	Retained string
	// Pinned is set if a saved checkpoint or a replay has a copy of the slot.
	Pinned bool
}

func (r Registry) idleSlots(ctx context.Context) ([]idleSlot, error) {
	session := r.NewSession()
	defer session.DB.Close()
	return pgquery.Structs[idleSlot](ctx, session, `
		SELECT slot_name::text, coalesce(route, ''), coalesce(`+pgdb.RouteNameSQL("slots.route")+`, ''),
			pg_size_pretty(coalesce(pg_current_wal_lsn() - restart_lsn, 0)),
			EXISTS (SELECT FROM relay.slots pin WHERE starts_with(pin.route, slots.route || '@'))
		FROM pg_replication_slots LEFT JOIN relay.slots ON slot = slot_name
		WHERE database = current_database() AND starts_with(slot_name, 'relay_') AND NOT active ORDER BY 1`)
}

// Orphans describes relay's slots in this database that none of the routes owns and nobody is reading.
// It leaves out those of a route that another process is running, whose slot is idle while its sink is down.
func (r Registry) Orphans(ctx context.Context, routes []string) (advice []string, _ error) {
	idle, err := r.idleSlots(ctx)
	if err != nil || len(idle) == 0 {
		return nil, err
	}
	running, err := r.RunningRoutes(ctx)
	if err != nil {
		return nil, err
	}
	for _, found := range idle {
		owns := func(route string) bool {
			return route == found.Owner || strings.HasPrefix(found.Owner, route+"@") || r.Name(route) == found.Name
		}
		if slices.ContainsFunc(routes, owns) || slices.ContainsFunc(running, owns) {
			continue
		}
		fix := fmt.Sprintf("run SELECT pg_drop_replication_slot('%s')", found.Name)
		if found.Owner != "" {
			fix = fmt.Sprintf("see what `relay teardown %s` would drop", found.OwnerName)
		}
		advice = append(advice, fmt.Sprintf("no route in this config reads slot %s, which holds %s of WAL and will fill the disk; "+
			"unless another config owns it, %s", found.Name, found.Retained, fix))
	}
	return advice, nil
}

// OrphansOfPolling is relay.SourceFeatures' Orphans for a source that polls. It adds the Leftovers of that source's routes.
func (r Registry) OrphansOfPolling(ctx context.Context, usage relay.Usage) ([]string, error) {
	unowned, orphansErr := r.Orphans(ctx, usage.Known)
	unread, leftoversErr := r.Leftovers(ctx, usage.Routes)
	return append(unowned, unread...), errors.Join(orphansErr, leftoversErr)
}

// Leftovers describes the slots of routes that poll. The routes are in use, so the advice removes only the slot.
func (r Registry) Leftovers(ctx context.Context, polling []string) (advice []string, _ error) {
	idle, err := r.idleSlots(ctx)
	if err != nil {
		return nil, err
	}
	for _, found := range idle {
		if !slices.Contains(polling, found.Owner) {
			continue
		}
		checkpoint, err := r.Checkpoint(ctx, found.Owner)
		if err != nil {
			return nil, err
		}
		// A route with no checkpoint begins where its slot does, and one whose checkpoint is in the WAL needs the slot to finish its switch.
		if kind := positions.KindOf(checkpoint.Position); kind == "" || kind == positions.WAL {
			continue
		}
		parked, err := r.ParkedStubs(ctx, found.Owner)
		if err != nil {
			return nil, err
		}
		advice = append(advice, fmt.Sprintf("route %s polls and does not read its slot %s, which holds %s of WAL and will fill the disk; %s",
			found.OwnerName, found.Name, found.Retained, leftoverFix(found, parked)))
	}
	return advice, nil
}

func leftoverFix(found idleSlot, parked []relay.ParkedStub) string {
	if slices.ContainsFunc(parked, func(stub relay.ParkedStub) bool { return position.SlotOf(stub.Ref) != "" }) {
		return "the slot may have the only copy of a parked event, so first send or skip what `relay parked list` shows"
	}
	statements := fmt.Sprintf("SELECT pg_drop_replication_slot('%[1]s'); DELETE FROM relay.slots WHERE slot = '%[1]s'", Bare(found.Name))
	if !found.Pinned { // A saved checkpoint or a replay needs the publication.
		statements += "; DROP PUBLICATION IF EXISTS " + Bare(found.Name)
	}
	return "unless the route is about to switch to postgres-wal, run `" + statements + "`"
}
