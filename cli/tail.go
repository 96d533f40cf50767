package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

func (a *app) tailCommand() *cobra.Command {
	var request admin.TailRequest
	var limit int
	command := &cobra.Command{
		Use:   "tail [ROUTE]",
		Short: "Print events as they commit, without moving any checkpoint",
		Long: `Print events as they commit, without moving any checkpoint: those of every pipeline, or those that
one route would send. With --json, each is a line in the envelope format.

` + pointHelp,
		Args: cobra.MaximumNArgs(1),
	}
	command.Flags().StringVar(&request.From, "from", string(relay.Latest), "the `POINT` to begin at")
	command.Flags().IntVarP(&limit, "limit", "n", 0, "exit after `N` events (default: never)")
	addSelectionFlags(command, &request.Only)
	command.PreRunE = require(func() bool { return limit >= 0 }, "--limit: give a number above zero")
	command.RunE = a.withClient(func(ctx context.Context, client *admin.Client, arguments []string) error {
		request.Names = arguments
		printer := &eventPrinter{output: bufio.NewWriter(os.Stdout), screen: term.Of(os.Stdout), json: a.json, limit: limit}
		if err := client.Tail(ctx, request, printer.print); !errors.Is(err, errLimitReached) && ctx.Err() == nil {
			return err
		}
		return nil
	})
	return command
}

var errLimitReached = errors.New("the limit has been reached")

type eventPrinter struct {
	output *bufio.Writer
	screen term.Screen
	json   bool
	// limit is the most events to print, or 0 for no limit.
	limit, printed int
	// The columns only grow, since lines that are printed cannot be moved.
	aggregateWidth, typeWidth int
}

func (p *eventPrinter) print(events []*relay.Event) error {
	if p.limit > 0 {
		events = events[:min(len(events), p.limit-p.printed)]
	}
	for _, event := range events {
		fmt.Fprintln(p.output, p.line(event))
	}
	p.printed += len(events)
	if err := p.output.Flush(); err != nil {
		return err
	}
	if p.limit > 0 && p.printed == p.limit {
		return errLimitReached
	}
	return nil
}

func (p *eventPrinter) line(event *relay.Event) string {
	if p.json {
		shown := *event
		if event.Fault != nil {
			shown.Headers = []relay.Header{{Name: "defect", Value: event.Err().Error()}}
		}
		return string(format.Envelope(&shown))
	}
	return strings.Join([]string{
		p.screen.Paint(term.Faint, event.Time.UTC().Format("2006-01-02T15:04:05.000Z")),
		p.column(term.Plain, event.AggregateType+" "+format.Text(event.AggregateID), &p.aggregateWidth),
		p.column(term.Good, event.Type, &p.typeWidth),
		p.screen.Paint(term.Faint, event.ID),
		p.payload(event),
	}, "  ")
}

// column pads a text to its column's width, which it first raises if the text needs that.
func (p *eventPrinter) column(style term.Style, text string, width *int) string {
	const widest = 40
	own := term.Width(text)
	*width = max(*width, min(own, widest))
	return p.screen.Paint(style, text) + strings.Repeat(" ", max(0, *width-own))
}

func (p *eventPrinter) payload(event *relay.Event) string {
	const longestOnScreen = 300
	switch {
	case event.Fault != nil:
		return p.screen.Paint(term.Bad, "rejected: "+event.Err().Error())
	case !utf8.Valid(event.Payload):
		return p.screen.Paint(term.Faint, fmt.Sprintf("(%d bytes that are not text)", len(event.Payload)))
	case p.screen.Live && utf8.RuneCount(event.Payload) > longestOnScreen:
		return printablef("%.*s…", longestOnScreen, event.Payload)
	}
	return term.Printable(string(event.Payload))
}
