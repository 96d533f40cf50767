package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/internal/term"
)

func (a *app) parkedCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "parked",
		Short: "Handle rejected events, and the events that wait behind them",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return usagef("parked needs a subcommand; see `relay parked --help`")
		},
	}
	command.AddCommand(a.parkedListCommand(), a.parkedShowCommand(), a.parkedSkipCommand(), a.orderCommand("retry",
		"Try a route's parked events again, in order: now by its leader, or else at the next run or drain", "retries its parked events now, or when it next runs. See `relay parked list` for what is left.", onStore(admin.RequestRetry)))
	return command
}

// parkedEvent is an entry of a report.
type parkedEvent struct {
	Route         string    `json:"route"`
	ID            string    `json:"id"`
	AggregateType string    `json:"aggregate_type"`
	AggregateID   string    `json:"aggregate_id"`
	EventType     string    `json:"event_type"`
	ParkedAt      time.Time `json:"parked_at"`
	// Reason is empty for an event that only waits for an earlier one.
	Reason string `json:"reason"`

	ordinal   uint64
	aggregate string
	settings  *route.Config
	// filtered is set if the route's filter now leaves the event out. The other fields then say nothing about it.
	filtered bool
}

func newParkedEvent(settings *route.Config, s route.Shown) parkedEvent {
	return parkedEvent{settings.Name, s.ID, s.AggregateType, s.AggregateID, s.EventType, s.ParkedAt, s.Reason, s.Ordinal, s.Aggregate, settings, s.Filtered}
}

// listParked returns the parked events of the routes, each route's in order.
func listParked(ctx context.Context, routes []route.Config) ([]parkedEvent, error) {
	events := []parkedEvent{}
	for _, settings := range routes {
		err := admin.VisitParked(ctx, settings, func(shown route.Shown) { events = append(events, newParkedEvent(&settings, shown)) })
		if settings.Store.Close(); err != nil {
			return nil, fmt.Errorf("%s: %w", settings.Name, err)
		}
	}
	return events, nil
}

// loadParked takes at most one route's name. With none, it looks at every route.
func (a *app) loadParked(command *cobra.Command, names []string) ([]parkedEvent, error) {
	if len(names) > 0 {
		settings, err := a.loadRoute(command, names[0])
		if err != nil {
			return nil, err
		}
		return listParked(command.Context(), []route.Config{settings})
	}
	configuration, err := a.load(command)
	if err != nil {
		return nil, err
	}
	if err := unmatched(configuration); err != nil {
		return nil, err
	}
	return listParked(command.Context(), configuration.Routes())
}

// findParked takes an id, after at most one route's name, and returns the first event that has it.
func (a *app) findParked(command *cobra.Command, arguments []string) (parkedEvent, error) {
	id := arguments[len(arguments)-1]
	events, err := a.loadParked(command, arguments[:len(arguments)-1])
	if err != nil {
		return parkedEvent{}, err
	}
	for _, event := range events {
		if !event.filtered && event.ID == state.Abridge(id) {
			return event, nil
		}
	}
	return parkedEvent{}, fmt.Errorf("no event %.100q is parked; see `relay parked list`", id)
}

func (a *app) parkedListCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list [ROUTE]",
		Short: "List each parked aggregate's first event and the reason; with --json, every event",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(command *cobra.Command, arguments []string) error {
			events, err := a.loadParked(command, arguments)
			if err != nil {
				return err
			}
			all := len(events)
			events = slices.DeleteFunc(events, func(event parkedEvent) bool { return event.filtered })
			text, filtered := parkedTable(events), all-len(events)
			if filtered > 0 {
				note := fmt.Sprintf("Not shown: %s that the filter now leaves out. The route drops them when it retries them.", countOf(int64(filtered), "parked event"))
				if text += "\n" + note; len(events) == 0 {
					text = note
				}
			}
			return report(a, struct {
				Entries  []parkedEvent `json:"entries"`
				Filtered int           `json:"filtered,omitempty"`
			}{events, filtered}, text)
		},
	}
}

func parkedTable(events []parkedEvent) string {
	if len(events) == 0 {
		return "Nothing is parked."
	}
	var firsts []parkedEvent
	counts := map[[2]string]int{}
	for _, event := range events {
		key := [2]string{event.Route, event.aggregate}
		if counts[key]++; counts[key] == 1 {
			firsts = append(firsts, event)
		}
	}
	rows := [][]term.Cell{term.Cells(term.Heading, "ROUTE", "ID", "AGGREGATE", "EVENTS", "SINCE", "REASON")}
	for _, first := range firsts {
		rows = append(rows, term.Cells(term.Plain, first.Route, first.ID, first.AggregateType+" "+first.AggregateID,
			strconv.Itoa(counts[[2]string{first.Route, first.aggregate}]), first.ParkedAt.Format(time.RFC3339), first.Reason))
	}
	return term.Of(os.Stdout).Table(rows)
}

func (a *app) parkedShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "show [ROUTE] ID",
		Short: "Print a parked event, payload included",
		Args:  cobra.RangeArgs(1, 2),
		RunE: func(command *cobra.Command, arguments []string) error {
			found, err := a.findParked(command, arguments)
			if err != nil {
				return err
			}
			defer found.settings.Store.Close()
			shown, err := found.read(command.Context())
			if err != nil {
				return err
			}
			found, envelope := newParkedEvent(found.settings, shown), format.Envelope(shown.Event)
			return report(a, struct {
				parkedEvent
				Event json.RawMessage `json:"event"`
			}{found, envelope}, fmt.Sprintf("Route:  %s\nParked: %s\nReason: %s\n%s",
				found.Route, found.ParkedAt.Format(time.RFC3339), term.Printable(cmp.Or(found.Reason, "it waits for an earlier event of its aggregate")), envelope))
		},
	}
}

// read returns the whole event, less what the config keeps from being sent.
func (e parkedEvent) read(ctx context.Context) (route.Shown, error) {
	stored, err := e.settings.Store.ReadParked(ctx, []uint64{e.ordinal})
	if err != nil {
		return route.Shown{}, err
	}
	shown, err := e.settings.Show(ctx, stored)
	if err != nil {
		return route.Shown{}, err
	}
	if len(shown) == 0 || shown[0].Filtered {
		return route.Shown{}, fmt.Errorf("event %.100q has just been released", e.ID)
	}
	return shown[0], nil
}

func (a *app) parkedSkipCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "skip ROUTE ID",
		Short: "Drop a parked event for good, and let its aggregate's later events go on",
		Args:  cobra.ExactArgs(2),
		RunE: func(command *cobra.Command, arguments []string) error {
			found, err := a.findParked(command, arguments)
			if err != nil {
				return err
			}
			defer found.settings.Store.Close()
			// Removing a note that does not exist shows whether this user may leave the one that releases the later events.
			if err := found.settings.Store.Note(command.Context(), "skip", ""); err != nil {
				return err
			}
			if err := found.settings.Store.SkipParked(command.Context(), found.ordinal); err != nil {
				return err
			}
			if err := admin.RequestRetry(command.Context(), found.settings.Store); err != nil {
				return fmt.Errorf("the event was dropped, but those behind it still wait: %w; run `relay parked retry %s` to finish", err, found.Route)
			}
			return report(a, found, term.Printable(fmt.Sprintf("%s will never send event %s.", found.Route, found.ID)))
		},
	}
}
