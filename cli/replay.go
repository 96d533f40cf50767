package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/term"
)

const approximateNote = "approximate: the route reads the WAL, but these are the outbox's rows as they are now, in the order of their seq; a saved name reads the WAL itself"

// selectionFlags cut a reading down to some events.
type selectionFlags struct{ aggregates, eventTypes []string }

func (f *selectionFlags) add(command *cobra.Command) {
	command.Flags().StringArrayVar(&f.aggregates, "aggregate", nil, "only the events of the aggregate with this `ID`; may be repeated")
	command.Flags().StringArrayVar(&f.eventTypes, "event-type", nil, "only the events of this `TYPE`; may be repeated")
}

func (f *selectionFlags) selection() admin.Selection {
	return admin.Selection{Aggregates: f.aggregates, Filters: []route.Filter{{EventTypes: f.eventTypes}}}
}

type replayFlags struct {
	selectionFlags
	from, to, into string
	rate, inFlight int
	dryRun         bool
}

func (a *app) replayCommand() *cobra.Command {
	var flags replayFlags
	command := &cobra.Command{
		Use:   "replay ROUTE --from POINT",
		Short: "Send history again, beside the live route",
		Long: `Send history again, beside the live route, whose checkpoint stays where it is.
Each event keeps its id, and gains the header "replay".

If a replay is interrupted, the same command goes on from where it was.

` + pointHelp,
		Example: `  relay replay flights/events --from before-release
  relay replay flights/events --from 2h --aggregate RL101 --dry-run
  relay replay flights/events --from earliest --into search`,
		Args: cobra.ExactArgs(1),
	}
	command.Flags().StringVar(&flags.from, "from", "", "the `POINT` to begin at")
	command.Flags().StringVar(&flags.to, "to", string(relay.AtCheckpoint), "the `POINT` to end at")
	command.Flags().StringVar(&flags.into, "into", "", "send to the pipeline's sink or target of this `NAME` instead")
	command.Flags().IntVar(&flags.rate, "rate", 0, "send at most `N` events a second (default: a quarter of a sink's limits.rate, or a target's)")
	command.Flags().IntVar(&flags.inFlight, "in-flight", 0, "keep at most `N` calls open (default: a quarter of a sink's limits.in_flight, or a target's)")
	command.Flags().BoolVar(&flags.dryRun, "dry-run", false, "count the events, and send none")
	flags.add(command)
	command.RunE = func(command *cobra.Command, arguments []string) error {
		switch {
		case flags.from == "":
			return usagef("--from: give a point, such as earliest, 2h or a saved name")
		case flags.rate < 0:
			return usagef("--rate: give a number above zero")
		case flags.inFlight < 0 || flags.inFlight > route.MostInFlight:
			return usagef("--in-flight: give a number from 1 to %d", route.MostInFlight)
		}
		whole, err := a.parse(command)
		if err != nil {
			return err
		}
		return a.againAfterRotation(command.Context(), whole, func(whole config.Config) error {
			configuration := match(command, whole, arguments[0])
			line, err := a.findTimeline(configuration, arguments[0])
			if err != nil {
				return err
			}
			request, err := flags.request(configuration, line.Name)
			if err != nil {
				return err
			}
			request.Others = otherRoutes(whole, line.Config)
			line.Source = request.Source
			view, err := line.View(command.Context())
			if err != nil {
				return err
			}
			return a.replay(command.Context(), view, flags, request)
		})
	}
	return command
}

func otherRoutes(configuration config.Config, replayed route.Config) (others []admin.OtherRoute) {
	var store string
	for _, pipeline := range configuration.Pipelines {
		if slices.Contains(pipeline.RouteNames(), replayed.Name) {
			store = pipeline.StoreID
		}
	}
	for _, pipeline := range configuration.Pipelines {
		for _, other := range pipeline.Routes {
			if other.Name != replayed.Name {
				others = append(others, admin.OtherRoute{Config: other, SameSource: pipeline.StoreID == store && other.Identity.Reads == replayed.Identity.Reads})
			}
		}
	}
	return others
}

// request has all but the functions and the other routes.
func (f replayFlags) request(configuration config.Config, name string) (admin.Replay, error) {
	pipeline := possibleOwners(configuration, name)[0]
	request := admin.Replay{Only: f.selection(), Flags: f.spelling(), StoredFlags: f.spelling(), To: f.to, ByEventType: len(f.eventTypes) > 0}
	into := pipeline.Name + "/" + strings.TrimPrefix(cmp.Or(f.into, name), pipeline.Name+"/")
	var refuses bool
	var names []string
	for _, target := range pipeline.Targets {
		if names = append(names, target.Name); pipeline.Name+"/"+target.Name == into {
			request.Source, request.Sink, request.Tuning, refuses = target.Source, target.Sink, target.Tuning, target.NoReplay
		}
	}
	for _, sink := range pipeline.Routes {
		if names = append(names, strings.TrimPrefix(sink.Name, pipeline.Name+"/")); sink.Name == into {
			request.Source, request.Sink, request.Tuning, request.Beside, refuses = sink.Source, sink.Sink, sink.Tuning, sink.Key, sink.NoReplay
			request.InFlight, request.Rate = (sink.InFlight+3)/4, (sink.Rate+3)/4
			request.Only.Filters = append(request.Only.Filters, sink.Filter)
			if stored := f; f.into != "" && sink.Key != sink.Name {
				stored.into = path.Base(sink.Key)
				request.StoredFlags = stored.spelling()
			}
		}
	}
	switch {
	case request.Sink == nil:
		return request, usagef("--into: pipeline %s has no sink or target %q; it has %s", pipeline.Name, f.into, strings.Join(names, ", "))
	case refuses:
		return request, usagef("%s is marked `replay: false`, so it takes no replay; send --into another sink or target, or remove that key", into)
	}
	request.Rate, request.InFlight, request.Reserved, request.Observe = cmp.Or(f.rate, request.Rate), cmp.Or(f.inFlight, request.InFlight), 1, false
	return request, nil
}

// spelling is the same for all commands that ask for the same replay, whatever their limits.
func (f replayFlags) spelling() string {
	text := "--from " + f.from
	if f.to != string(relay.AtCheckpoint) {
		text += " --to " + f.to
	}
	for _, aggregate := range slices.Sorted(slices.Values(f.aggregates)) {
		text += fmt.Sprintf(" --aggregate %q", aggregate)
	}
	for _, eventType := range slices.Sorted(slices.Values(f.eventTypes)) {
		text += fmt.Sprintf(" --event-type %q", eventType)
	}
	if f.into != "" {
		text += " --into " + f.into
	}
	return text
}

func (a *app) replay(ctx context.Context, view admin.View, flags replayFlags, request admin.Replay) error {
	bar := &term.Bar{Screen: term.Of(os.Stderr), Output: os.Stderr}
	defer bar.Clear()
	request.Show = func(progress admin.Progress) {
		text := countOf(progress.Events, "event")
		if progress.Yielding {
			text += ", slowed while the live route is behind"
		}
		if !a.json {
			bar.Show(progress.Fraction, text)
		}
	}
	request.Find = func() (relay.Range, error) {
		from, fromErr := view.Point("--from", flags.from)
		to, toErr := view.Point("--to", flags.to)
		if err := cmp.Or(fromErr, toErr); err != nil {
			return relay.Range{}, err
		}
		if !from.Time.IsZero() && !to.Time.IsZero() && to.Time.Before(from.Time) {
			return relay.Range{}, usagef("--to is before --from; swap them")
		}
		excerpt, err := view.Plan(ctx, from, to)
		if excerpt.Overlong {
			a.log.Warn("the WAL cannot tell which rows lie before the last point, so later ones are included, even if the route has not sent them yet")
		}
		return excerpt, err
	}
	if flags.dryRun {
		return a.countReplay(ctx, view, request, bar)
	}
	outcome, err := view.Replay(ctx, request)
	if bar.Clear(); err != nil {
		return err
	}
	text := fmt.Sprintf("Replayed %s of %s", countOf(outcome.Events, "event"), view.Name)
	if flags.into != "" {
		text += " into " + flags.into
	}
	if outcome.Resumed {
		text += ", after those of the earlier run"
	}
	if text += "."; outcome.Approximate {
		text += "\nThe replay was " + approximateNote + "."
	}
	if outcome.Events == 0 && view.Record.Position == "" && flags.to == string(relay.AtCheckpoint) {
		text += "\nThe route has not run yet, so its checkpoint is at the start; add --to latest to go beyond it."
	}
	result := struct {
		Route string `json:"route"`
		admin.Outcome
	}{view.Name, outcome}
	// A sink that prints has the standard output to itself.
	if request.Sink.Features().Stdout {
		return reportTo(os.Stderr, a, result, text)
	}
	return report(a, result, text)
}

func (a *app) countReplay(ctx context.Context, view admin.View, request admin.Replay, bar *term.Bar) error {
	preview, err := view.DryRun(ctx, request)
	if bar.Clear(); err != nil {
		return err
	}
	text := "Would replay " + countOf(preview.Events, "event")
	if !preview.First.IsZero() {
		text += fmt.Sprintf(" (%s), written from %s to %s", term.Size(preview.Bytes), preview.First.Format(time.RFC3339), preview.Last.Format(time.RFC3339))
	}
	if preview.Resumed {
		text += ", after those of the earlier run"
	}
	if text += ". Nothing was sent."; preview.Approximate {
		text += "\nThe replay would be " + approximateNote + "."
	}
	return report(a, struct {
		Route  string `json:"route"`
		DryRun bool   `json:"dry_run"`
		admin.Preview
	}{view.Name, true, preview}, text)
}
