package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os"
	"strconv"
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
The list includes the events of unfinished replays, under the name ROUTE@REPLAY.`,
		PreRunE: flags.check,
		RunE: a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
			list, err := client.ListParked(ctx, arguments[:min(1, len(arguments))]...)
			if err != nil {
				return err
			}
			parked := len(list.Entries)
			if list.Entries, err = flags.selection(arguments).Pick(list.Entries); err != nil {
				return err
			}
			var lines []string
			if len(list.Entries) == 0 && parked > 0 {
				lines = append(lines, "No parked event matches, of "+countOf(parked, "parked event")+".")
			}
			if len(list.Entries) > 0 {
				lines = append(lines, parkedTable(term.Of(os.Stdout), list.Entries))
			}
			if list.Filtered > 0 {
				lines = append(lines, "Not shown: "+countOf(list.Filtered, "parked event")+
					" that the filter now leaves out. The route drops them when it retries them.")
			}
			if len(lines) == 0 {
				lines = append(lines, "Nothing is parked.")
			}
			return report(a, list, lines...)
		}),
	}
	flags.addTo(command)
	return command
}

// parkedTable has a row for each aggregate.
func parkedTable(screen term.Screen, events []admin.ParkedEvent) string {
	type aggregate struct{ route, key string }
	counts := map[aggregate]int{}
	var firsts []admin.ParkedEvent
	for _, event := range events {
		key := aggregate{event.Route, event.AggregateKey}
		if counts[key] == 0 {
			firsts = append(firsts, event)
		}
		counts[key]++
	}
	rows := [][]term.Cell{term.Cells(term.Heading, "ROUTE", "ID", "AGGREGATE", "EVENTS", "SINCE", "REASON")}
	for _, first := range firsts {
		count := counts[aggregate{first.Route, first.AggregateKey}]
		rows = append(rows, term.Cells(term.Plain,
			first.Route, first.ID, first.AggregateType+" "+first.AggregateID, strconv.Itoa(count), first.ParkedAt.Format(time.RFC3339), first.Reason))
	}
	return screen.Table(rows)
}

func (a *app) parkedShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "show [ROUTE] ID",
		Short: "Print a parked event, payload included",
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
			return report(a, result,
				"Route:  "+parked.Route,
				"Parked: "+parked.ParkedAt.Format(time.RFC3339),
				"Reason: "+term.Printable(cmp.Or(parked.Reason, "it waits for an earlier event of its aggregate")),
				string(result.Event))
		}),
	}
}

// parkedFlags select parked events, together with the ids that follow a command's ROUTE.
type parkedFlags struct {
	only admin.Selection
	all  bool
}

func (f *parkedFlags) addTo(command *cobra.Command) {
	addSelectionFlags(command, &f.only)
	command.Flags().BoolVar(&f.all, "all", false, "all parked events")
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
	return admin.ParkedSelection{IDs: arguments[min(1, len(arguments)):], Selection: f.only}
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
			events, err := client.SelectParked(ctx, route, flags.selection(arguments))
			if err != nil {
				return err
			}
			if len(events) == 0 {
				return errors.New("no parked event matches; see `relay parked list`")
			}
		}
		if err := client.RetryParked(ctx, route); err != nil {
			return err
		}
		return report(a, routesReport{[]string{route}},
			route+" retries its parked events now, or when it next runs. See `relay parked list` for what is left.")
	})
	return command
}
