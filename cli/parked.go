package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

func (a *app) parkedListCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list [ROUTE]",
		Short: "List each parked aggregate's first event and the reason; with --json, every event",
		Args:  cobra.MaximumNArgs(1),
		RunE: a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
			list, err := client.ListParked(ctx, arguments...)
			if err != nil {
				return err
			}
			var lines []string
			if len(list.Entries) > 0 {
				lines = append(lines, parkedTable(list.Entries))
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
}

// parkedTable has a row for each aggregate.
func parkedTable(events []admin.ParkedEvent) string {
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
	return term.Of(os.Stdout).Table(rows)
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

func (a *app) parkedSkipCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "skip ROUTE ID",
		Short: "Drop a parked event for good, and let its aggregate's later events go on",
		Args:  cobra.ExactArgs(2),
		RunE: a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
			skipped, err := client.SkipParked(ctx, arguments[0], arguments[1])
			if err != nil {
				return err
			}
			return report(a, skipped, printablef("%s will never send event %s.", skipped.Route, skipped.ID))
		}),
	}
}

func (a *app) parkedRetryCommand() *cobra.Command {
	return a.requestCommand("retry", "Send a route's parked events again, in order: now if the route is running, or else when it next runs",
		(*admin.Client).RetryParked, "retries its parked events now, or when it next runs. See `relay parked list` for what is left.")
}
