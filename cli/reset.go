package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

type resetReport struct {
	Route string `json:"route"`
	To    string `json:"to"`
	// From is the position that was left, and is empty unless Applied.
	From    string `json:"from"`
	Applied bool   `json:"applied"`
	// AcceptedGap is the text of the gap, if there is one. `checkpoint list` shows only the start of a long one.
	AcceptedGap string           `json:"accepted_gap,omitempty"`
	Skips       admin.EventCount `json:"skips"`
	Repeats     admin.EventCount `json:"repeats"`
	// Refusal is why a reset with --yes would fail. Only a preview has it.
	Refusal string `json:"refusal,omitempty"`
}

func (a *app) resetCommand() *cobra.Command {
	var to string
	var confirmed bool
	command := &cobra.Command{
		Use:   "reset ROUTE --to POINT --yes",
		Short: "Move a route's checkpoint, which also accepts a gap",
		Long: `Move a route's checkpoint, which also accepts a gap. A running daemon follows within seconds,
and ` + "`relay checkpoint list`" + ` shows who did it and when.

Without --yes, say what would be skipped or repeated, change nothing, and exit 2.

` + pointHelp,
		Args: cobra.ExactArgs(1),
	}
	command.Flags().StringVar(&to, "to", "", "the `POINT` to move to")
	command.Flags().BoolVar(&confirmed, "yes", false, "make the change")
	command.PreRunE = require(func() bool { return to != "" }, "--to: give a point, such as earliest, latest or a saved name")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		route := arguments[0]
		plan, err := client.PlanReset(ctx, route, to)
		if err != nil {
			return err
		}
		result := resetReport{
			Route: route, To: to, AcceptedGap: errorText(plan.Gap), Skips: plan.Skips, Repeats: plan.Repeats, Refusal: errorText(plan.Refusal),
		}
		effect := resetEffect(plan, relay.Point(to))
		if !confirmed {
			return reportPreview(a, result, plan.Refusal, route+" would "+effect)
		}
		reset, err := plan.Apply(ctx)
		if err != nil {
			return err
		}
		result.From = reset.From
		result.Applied = true
		lines := []string{route + " will " + effect}
		if reset.From != "" && plan.Gap == nil {
			lines = append(lines, "It was at "+shortPosition(reset.From))
		}
		return report(a, result, lines...)
	})
	return command
}

// resetEffect completes "ROUTE will".
func resetEffect(plan *admin.ResetPlan, to relay.Point) string {
	var effects []string
	repeats := eventCountText(plan.Repeats, plan.Gap)
	if to == relay.Earliest {
		effects = append(effects, "send every event that the source still has, pending ones included, and so repeat "+repeats)
	} else if plan.Repeats.Events > 0 || !plan.Repeats.Complete {
		effects = append(effects, "send again "+repeats)
	}
	skips := eventCountText(plan.Skips, plan.Gap)
	if to == relay.Latest {
		effects = append(effects, "skip, for good, every event that has not been delivered yet: "+skips)
	} else if plan.Skips.Events > 0 || !plan.Skips.Complete {
		effects = append(effects, "skip, for good, "+skips)
	}
	if len(effects) == 0 {
		effects = append(effects, "skip no event and repeat none")
	}
	if plan.Gap != nil {
		effects = append(effects, "accept the "+plan.Gap.Error())
	}
	return term.Printable(strings.Join(effects, ", and ")) + "."
}

// eventCountText does not say why nothing could be counted if there is a gap, since the caller names the gap.
func eventCountText(count admin.EventCount, gap error) string {
	text := countOf(count.Events, "event")
	if !count.First.IsZero() {
		text += ", " + writtenText(count.Tally)
	}
	switch {
	case count.Complete:
		return text
	case count.Events > 0:
		return "at least " + text + " (" + count.Doubt + ")"
	case gap != nil:
		return "an unknown number of events"
	}
	return "an unknown number of events (" + count.Doubt + ")"
}
