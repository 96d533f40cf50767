package cli

import (
	"fmt"
	"strings"
	"time"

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
	AcceptedGap string      `json:"accepted_gap,omitempty"`
	Skips       admin.Share `json:"skips"`
	Repeats     admin.Share `json:"repeats"`
	// Refusal is why a reset with --yes would fail. Only a preview has it.
	Refusal string `json:"refusal,omitempty"`
}

func (a *app) resetCommand() *cobra.Command {
	var point string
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
	command.Flags().StringVar(&point, "to", "", "the `POINT` to move to")
	command.Flags().BoolVar(&confirmed, "yes", false, "make the change")
	command.RunE = func(command *cobra.Command, arguments []string) error {
		if point == "" {
			return usagef("--to: give a point, such as earliest, latest or a saved name")
		}
		lines, err := a.loadTimelines(command, arguments)
		if err != nil {
			return err
		}
		line := lines[0]
		defer line.Store.Close()
		plan, err := line.PlanReset(command.Context(), "--to", point)
		if err != nil {
			return err
		}
		result := resetReport{Route: line.Name, To: point, Skips: plan.Skips, Repeats: plan.Repeats}
		if plan.Gap != nil {
			result.AcceptedGap = plan.Gap.Error()
		}
		effect := resetEffect(plan, relay.Point(point))
		if !confirmed {
			if plan.Refusal != nil {
				result.Refusal = plan.Refusal.Error()
			}
			if a.json {
				_ = report(a, result, "") // The usage error matters more.
			}
			return usagef("%s would %s\n%s", line.Name, effect, endOfPreview(plan.Refusal))
		}
		record, err := plan.Apply(command.Context())
		if err != nil {
			return err
		}
		text := fmt.Sprintf("%s will %s", line.Name, effect)
		if result.From, result.Applied = record.From, true; record.From != "" && plan.Gap == nil {
			text += "\nIt was at " + shortPosition(record.From)
		}
		return report(a, result, text)
	}
	return command
}

// endOfPreview says what the same command would do with --yes.
func endOfPreview(refusal error) string {
	if refusal != nil {
		return fmt.Sprintf("With --yes, that would be refused: %v\nNothing was changed.", refusal)
	}
	return "Nothing was changed. Add --yes to go ahead."
}

func resetEffect(plan admin.ResetPlan, point relay.Point) string {
	var effects []string
	describe := func(verb string, share admin.Share, all string, isAll bool) {
		what := countOf(share.Events, "event")
		if share.Events > 0 && !share.First.IsZero() {
			what += fmt.Sprintf(", written from %s to %s", share.First.Format(time.RFC3339), share.Last.Format(time.RFC3339))
		}
		switch {
		case !share.Complete && share.Events > 0:
			what = "at least " + what + " (" + share.Doubt + ")"
		case !share.Complete && plan.Gap != nil:
			what = "an unknown number of events"
		case !share.Complete:
			what = "an unknown number of events (" + share.Doubt + ")"
		case share.Events == 0 && !isAll:
			return
		}
		if isAll {
			verb = all
		}
		effects = append(effects, verb+" "+what)
	}
	describe("send again", plan.Repeats, "send every event that the source still has, pending ones included, and so repeat", point == relay.Earliest)
	describe("skip, for good,", plan.Skips, "skip, for good, every event that has not been delivered yet:", point == relay.Latest)
	if len(effects) == 0 {
		effects = append(effects, "skip no event and repeat none")
	}
	if plan.Gap != nil {
		effects = append(effects, fmt.Sprintf("accept the %v", plan.Gap))
	}
	return term.Printable(strings.Join(effects, ", and ")) + "."
}

func countOf(count int64, thing string) string {
	if count != 1 {
		thing += "s"
	}
	return fmt.Sprint(count, " ", thing)
}
