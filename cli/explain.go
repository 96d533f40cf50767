package cli

import (
	"context"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

func (a *app) explainCommand() *cobra.Command {
	var request admin.ExplainRequest
	command := &cobra.Command{
		Use:   "explain [ID]",
		Short: "Say what became of an event, or of an aggregate's events, on each route",
		Long: `Say what became of an event, or of an aggregate's events, on each route: pending, delivered,
filtered, parked, deferred, dead_lettered, expired or skipped. Where history no longer
reaches, the fate is unknown, and the command says why.

It needs no running instance, stores nothing, and is safe beside a running route.
It reads Kafka, Kinesis and NATS back, to say where a delivered event is.

Exit 1 if no such event is found, or if a route's source or state cannot be read.`,
		Example: "  relay explain 0194d3c2-7a41-7c55-9f0e-3b1f6f0a2c11\n  relay explain --aggregate RL101 --route flights/events",
		Args:    cobra.MaximumNArgs(1),
	}
	flags := command.Flags()
	flags.StringVar(&request.AggregateID, "aggregate", "", "explain the events of the aggregate with this `ID`")
	flags.StringArrayVar(&request.Routes, "route", nil, "only on this `ROUTE`; may be repeated")
	flags.IntVar(&request.Limit, "limit", admin.DefaultExplainLimit, "take at most this `NUMBER` of events from the source, and as many from the state")
	flags.DurationVar(&request.SinkTimeout, "sink-timeout", admin.DefaultSinkTimeout, "read the sinks back for at most this `DURATION`; 0 reads none")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		if len(arguments) > 0 {
			request.ID = arguments[0]
		}
		result, err := client.Explain(ctx, request)
		if len(result.Events) == 0 && (!a.json || !errors.Is(err, admin.ErrNoSuchEvent)) {
			return err
		}
		return errors.Join(report(a, result, explanationLines(term.Of(os.Stdout), result)...), err)
	})
	return command
}

func explanationLines(screen term.Screen, result admin.Explanation) (lines []string) {
	for i, event := range result.Events {
		if i > 0 {
			lines = append(lines, "")
		}
		lines = append(lines, screen.Paint(term.Heading, term.Printable(eventHeading(event))))
		var rows [][]term.Cell
		for _, fate := range event.Routes {
			rows = append(rows, []term.Cell{{}, {Text: fate.Route}, {Text: string(fate.Fate), Style: fateStyle(fate.Fate)}, {Text: fateDetails(fate)}})
			for _, note := range fate.Notes {
				rows = append(rows, []term.Cell{{}, {}, {}, {Text: note}})
			}
		}
		lines = append(lines, screen.Table(rows))
	}
	if len(result.Caveats) > 0 {
		lines = append(lines, "")
	}
	for _, caveat := range result.Caveats {
		lines = append(lines, screen.Paint(term.Warning, term.Printable(caveat)))
	}
	return lines
}

func eventHeading(event admin.ExplainedEvent) string {
	heading := event.ID
	if event.EventType+event.AggregateType+event.AggregateID != "" {
		heading += ": " + event.EventType + " of " + event.AggregateType + " " + event.AggregateID
	}
	if !event.Time.IsZero() {
		heading += ", written " + event.Time.Format(time.RFC3339)
	}
	return heading
}

func fateStyle(fate admin.Fate) term.Style {
	switch fate {
	case admin.FateDelivered:
		return term.Good
	case admin.FatePending, admin.FateFiltered:
		return term.Plain
	default:
		return term.Warning
	}
}

func fateDetails(fate admin.RouteFate) string {
	var parts []string
	addIf := func(applies bool, text string) {
		if applies {
			parts = append(parts, text)
		}
	}
	addIf(fate.Log != "", "in "+fate.String())
	addIf(fate.Target != "", "to the target "+fate.Target)
	addIf(!fate.At.IsZero(), "at "+fate.At.UTC().Format(time.RFC3339))
	addIf(fate.By != "", "by "+fate.By)
	addIf(fate.Comment != "", "("+fate.Comment+")")
	details := strings.Join(parts, " ")
	if details != "" && fate.Reason != "" {
		details += ": "
	}
	return details + fate.Reason
}
