package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/matching"
	"github.com/relay/relay/internal/term"
)

// teardownReport is what a teardown drops, or would drop.
type teardownReport struct {
	routesReport
	Applied    bool `json:"applied"`
	Checkpoint bool `json:"checkpoint"`
	Parked     int  `json:"parked"`
	// Saved and Replays have the names of the saved checkpoints and the unfinished replays.
	Saved        []string       `json:"saved"`
	Replays      []string       `json:"replays"`
	ReplayParked int            `json:"replay_parked"`
	Objects      []relay.Object `json:"objects"`
	WALBytes     int64          `json:"wal_bytes"`
	// Refusal is why a teardown with --yes would fail. Only a preview has it.
	Refusal string `json:"refusal,omitempty"`
}

func (a *app) teardownCommand() *cobra.Command {
	var confirmed bool
	command := &cobra.Command{
		Use:   "teardown ROUTE --yes",
		Short: "Forget a route, so that nothing is kept for it any longer",
		Long: `Forget a route that no instance is running, and drop its parked events, saved checkpoints,
replication slot and publication. The outbox stays.

Without --yes, list and count what would be dropped, change nothing, and exit 2.
With it, a teardown that is refused changes nothing, and one that is cut short can be run again.

The route may already be gone from the config, as long as its database is still there.
An instance that still has it in its config would start it afresh, as a new route.`,
		Args: cobra.ExactArgs(1),
	}
	command.Flags().BoolVar(&confirmed, "yes", false, "make the change")
	command.RunE = func(command *cobra.Command, arguments []string) error {
		configuration, err := a.parse(command)
		if err != nil {
			return err
		}
		name := arguments[0]
		plans, refusal := a.planTeardown(command.Context(), configuration, name)
		result := describeTeardown(name, plans)
		if !confirmed {
			return a.previewTeardown(configuration, result, refusal)
		}
		if refusal != nil {
			return fmt.Errorf("%s: %w\nNothing was changed.", name, refusal) //nolint:staticcheck,revive // The last line is a sentence of its own.
		}
		found := false
		for _, plan := range plans {
			removed, err := plan.Apply(access.OverrideReadOnly(command.Context()))
			if err != nil {
				return fmt.Errorf("%s: %w\nRun the same command again to finish the teardown", name, err)
			}
			found = found || removed
		}
		if !found && !slices.Contains(routeNames(configuration), name) {
			return nothingStored(configuration, name)
		}
		result.Applied = true
		var lines []string
		for _, item := range result.items() {
			lines = append(lines, term.Printable("Dropped "+item+"."))
		}
		return report(a, result, strings.Join(append(lines, term.Printable("Nothing is kept for "+name+" any longer.")), "\n"))
	}
	return command
}

func nothingStored(configuration config.Config, name string) error {
	return usagef("nothing is stored for a route %q; the config's routes are %s", name, strings.Join(routeNames(configuration), ", "))
}

// possibleOwners is the route's pipeline, or all of them if that is gone from the config too.
func possibleOwners(configuration config.Config, route string) []config.Pipeline {
	for _, pipeline := range configuration.Pipelines {
		if strings.HasPrefix(route, pipeline.Name+"/") {
			return []config.Pipeline{pipeline}
		}
	}
	return configuration.Pipelines
}

// planTeardown returns a plan for each store that may have the route, and every reason why none of them may be applied.
func (a *app) planTeardown(ctx context.Context, configuration config.Config, name string) (plans []admin.TeardownPlan, refusal error) {
	owners := possibleOwners(configuration, name)
	for _, pipeline := range owners {
		var plan admin.TeardownPlan
		listing, err := matching.Read(ctx, configuration, pipeline, name)
		if err == nil {
			key, mistake := keyToTearDown(listing, name)
			if mistake != nil {
				return nil, mistake
			}
			plan, err = a.storedTimeline(pipeline, name, key).PlanTeardown(ctx)
		}
		sameStore := func(other admin.TeardownPlan) bool { return other.Store == plan.Store }
		switch {
		case err != nil && len(owners) > 1:
			refusal = errors.Join(refusal, fmt.Errorf("pipeline %s may have the route too: %w", pipeline.Name, err))
		case err != nil:
			refusal = err
		case !slices.ContainsFunc(plans, sameStore):
			plans = append(plans, plan)
		case plan.Refusal == nil:
			// Pipelines that share a database may log in as different users, of whom only one may drop it all.
			plans[slices.IndexFunc(plans, sameStore)] = plan
		}
	}
	for _, plan := range plans {
		refusal = errors.Join(refusal, plan.Refusal)
	}
	return plans, refusal
}

// keyToTearDown refuses a name on which the config and the store disagree, since the other name still uses that state.
func keyToTearDown(listing matching.Result, name string) (string, error) {
	stored, found := identity.Find(listing.Stored, name)
	if match, listed := listing.Matches[name]; listed {
		if match.Stored == nil || match.Stored.Name == name || !match.Stored.WasNamed(name) {
			return match.Key, nil
		}
		stored = *match.Stored
	} else if !found {
		return name, nil
	}
	for other, match := range listing.Matches {
		if match.Key == stored.Key && other != name {
			return "", usagef("the config has this route under the name %s, which uses the same state", other)
		}
	}
	if stored.Name != name {
		return "", usagef("this route has been renamed to %s, and nothing is kept under the old name", stored.Name)
	}
	return stored.Key, nil
}

func describeTeardown(name string, plans []admin.TeardownPlan) teardownReport {
	result := teardownReport{routesReport: routesReport{[]string{name}}, Saved: []string{}, Replays: []string{}, Objects: []relay.Object{}}
	for _, plan := range plans {
		result.Checkpoint = result.Checkpoint || plan.HasCheckpoint
		result.Parked += plan.Parked
		result.ReplayParked += plan.ReplayParked
		result.WALBytes += plan.WALBytes
		result.Objects = append(result.Objects, plan.Objects...)
		for _, kept := range plan.Kept {
			if kept.IsReplay() {
				result.Replays = append(result.Replays, kept.Name)
			} else {
				result.Saved = append(result.Saved, kept.Name)
			}
		}
	}
	return result
}

// items has a phrase for each thing that is dropped.
func (r teardownReport) items() (items []string) {
	if r.Checkpoint {
		items = append(items, "the checkpoint")
	}
	if r.Parked > 0 {
		items = append(items, countOf(int64(r.Parked), "parked event")+", of which relay may keep the only copy")
	}
	if len(r.Saved) > 0 {
		items = append(items, countOf(int64(len(r.Saved)), "saved checkpoint")+": "+strings.Join(r.Saved, ", "))
	}
	if len(r.Replays) > 0 {
		items = append(items, countOf(int64(len(r.Replays)), "unfinished replay")+": "+strings.Join(r.Replays, ", "))
	}
	if r.ReplayParked > 0 {
		items = append(items, countOf(int64(r.ReplayParked), "event")+" that a replay has parked")
	}
	for _, object := range r.Objects {
		items = append(items, object.String())
	}
	if r.WALBytes > 0 {
		items = append(items, "the route's claim on "+term.Size(r.WALBytes)+" of WAL")
	}
	return items
}

// previewTeardown always returns a usage error.
func (a *app) previewTeardown(configuration config.Config, result teardownReport, refusal error) error {
	name, items := result.Names[0], result.items()
	if len(items) == 0 && refusal == nil && !slices.Contains(routeNames(configuration), name) {
		return nothingStored(configuration, name)
	}
	var lines []string
	if len(items) > 0 {
		lines = append(lines, fmt.Sprintf("A teardown of %q would drop:", name))
		for _, item := range items {
			lines = append(lines, "  "+item)
		}
		lines = append(lines, "The events that it has not delivered would no longer be kept for it.")
	} else if refusal == nil {
		lines = append(lines, fmt.Sprintf("Route %q has no checkpoint, parked event or replication slot.", name))
	}
	if refusal != nil {
		result.Refusal = refusal.Error()
	}
	lines = append(lines, endOfPreview(refusal))
	if a.json {
		_ = report(a, result, "") // The usage error matters more.
	}
	return usagef("%s", strings.Join(lines, "\n"))
}
