package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

func (a *app) parkedListCommand() *cobra.Command {
	var flags parkedFlags
	command := &cobra.Command{
		Use:   "list [ROUTE] [ID...]",
		Short: "List each parked aggregate's first event and the reason; with --json, every event",
		Long: `List each parked aggregate's first event and the reason; with --json, every event.
The list includes the events of unfinished replays, under the name ROUTE@REPLAY.
Deferred events are listed only with --deferred, and are otherwise counted.`,
		PreRunE: flags.check,
		RunE: a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
			routes := arguments[:min(1, len(arguments))]
			if a.json {
				return printParkedJSON(ctx, client, routes, flags.selection(arguments))
			}
			var totals admin.ParkedTotals
			unlisted, err := client.EachParked(ctx, routes, flags.selection(arguments), func(event admin.ParkedEvent) error {
				totals.Add(event)
				return nil
			})
			if err != nil {
				return err
			}
			return report(a, parkedListJSON{Unlisted: unlisted}, parkedListLines(totals, unlisted)...)
		}),
	}
	flags.addTo(command)
	return command
}

func (a *app) parkedShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "show [ROUTE] ID",
		Short: "Print a parked or deferred event, payload included",
		Args:  cobra.RangeArgs(1, 2),
		RunE: a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
			last := len(arguments) - 1
			parked, event, err := client.ShowParked(ctx, arguments[last], arguments[:last]...)
			if err != nil {
				return err
			}
			result := struct {
				admin.ParkedEvent
				Event json.RawMessage `json:"event"`
			}{parked, format.Envelope(event)}
			since := "Parked: "
			if parked.Deferred {
				since = "Deferred: "
			}
			return report(a, result,
				"Route:  "+parked.Route,
				since+parked.ParkedAt.Format(time.RFC3339),
				"Reason: "+term.Printable(cmp.Or(parked.Reason, "it waits for an earlier event of its aggregate")),
				string(result.Event))
		}),
	}
}

// parkedFlags select parked events, together with the ids that follow a command's ROUTE.
type parkedFlags struct {
	only          admin.Selection
	all, deferred bool
}

func (f *parkedFlags) addTo(command *cobra.Command) {
	addSelectionFlags(command, &f.only)
	command.Flags().BoolVar(&f.all, "all", false, "all parked events")
	command.Flags().BoolVar(&f.deferred, "deferred", false, "select among the deferred events too")
}

func (f *parkedFlags) narrows() bool {
	return len(f.only.AggregateIDs) > 0 || len(f.only.EventTypes) > 0
}

// check is a cobra PreRunE.
func (f *parkedFlags) check(_ *cobra.Command, arguments []string) error {
	if f.all && (f.narrows() || len(arguments) > 1) {
		return admin.Usagef("give either --all, or ids, --aggregate and --event-type, not both")
	}
	return nil
}

func (f *parkedFlags) selection(arguments []string) admin.ParkedSelection {
	return admin.ParkedSelection{IDs: arguments[min(1, len(arguments)):], Selection: f.only, Deferred: f.deferred}
}

func (a *app) parkedRetryCommand() *cobra.Command {
	var flags parkedFlags
	command := &cobra.Command{
		Use:   "retry ROUTE [ID...]",
		Short: "Send a route's parked events again, in order: now if the route is running, or else when it next runs",
		Long: `Send a route's parked events again, in order: now if the route is running, or else when it next runs.

A route always retries all its parked aggregates together. With ids, --aggregate or
--event-type, the command first makes sure that such an event is parked, and fails if none is.`,
		Args:    cobra.MinimumNArgs(1),
		PreRunE: flags.check,
	}
	flags.addTo(command)
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		route := arguments[0]
		if len(arguments) > 1 || flags.narrows() {
			plan, err := client.SelectParked(ctx, route, flags.selection(arguments))
			if err != nil {
				return err
			}
			if plan.Events == 0 && plan.Unlisted.Deferred > 0 {
				return errors.New("only deferred events match, which the route sends by itself once it can; add --deferred to select them")
			}
			if plan.Events == 0 {
				return errors.New("no parked event matches; see `relay parked list`")
			}
		}
		if err := client.RetryParked(ctx, route); err != nil {
			return err
		}
		line := route + " retries its parked events now, or when it next runs."
		if client.WaitsForRetryAfter(ctx, route) {
			line = route + " retries its parked events, but the sink has asked for a wait with Retry-After. " +
				"To end the wait, run `relay resume " + route + "`."
		}
		return report(a, routesReport{[]string{route}}, line+" See `relay parked list` for what is left.")
	})
	return command
}
