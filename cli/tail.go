package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/term"
)

func (a *app) tailCommand() *cobra.Command {
	var only selectionFlags
	var from string
	var limit int
	command := &cobra.Command{
		Use:   "tail [ROUTE]",
		Short: "Print events as they commit, moving no checkpoint",
		Long: `Print events as they commit, moving no checkpoint: those of every pipeline, or those that
one route would send. With --json, each is a line in the envelope format.

` + pointHelp,
		Args: cobra.MaximumNArgs(1),
	}
	command.Flags().StringVar(&from, "from", string(relay.Latest), "the `POINT` to begin at")
	command.Flags().IntVarP(&limit, "limit", "n", 0, "exit after `N` events (default: never)")
	only.add(command)
	command.RunE = func(command *cobra.Command, arguments []string) error {
		if limit < 0 {
			return usagef("--limit: give a number above zero")
		}
		configuration, err := a.load(command, arguments...)
		if err != nil {
			return err
		}
		lines, err := a.tailed(configuration, arguments)
		if err != nil {
			return err
		}
		printer := &eventPrinter{output: bufio.NewWriter(os.Stdout), screen: term.Of(os.Stdout), json: a.json, left: limit}
		tailing, ctx := errgroup.WithContext(command.Context())
		for _, line := range lines {
			tailing.Go(func() error { return a.tail(ctx, line, from, only.selection(), printer) })
		}
		if err := tailing.Wait(); !errors.Is(err, errPrintedAll) && command.Context().Err() == nil {
			return err
		}
		return nil
	}
	return command
}

// tailed takes a route's name, a pipeline's or none. A pipeline is read as its first route would be with no filter.
func (a *app) tailed(configuration config.Config, names []string) (lines []admin.Timeline, err error) {
	for _, pipeline := range configuration.Pipelines {
		if len(names) == 0 || names[0] == pipeline.Name {
			line := admin.Of(pipeline, pipeline.Routes[0], a.log)
			line.Filter = route.Filter{}
			lines = append(lines, line)
		}
	}
	if len(lines) > 0 {
		return lines, nil
	}
	line, err := a.findTimeline(configuration, names[0])
	return []admin.Timeline{line}, err
}

func (a *app) tail(ctx context.Context, line admin.Timeline, text string, only admin.Selection, printer *eventPrinter) error {
	view, err := line.View(ctx)
	if err != nil {
		return err
	}
	from, err := view.Point("--from", text)
	if err != nil {
		return err
	}
	pipeline, _, _ := strings.Cut(line.Name, "/")
	announce := sync.OnceFunc(func() { a.log.Info("following", "pipeline", pipeline) })
	return view.Follow(ctx, from, only, func(batch relay.Batch) error {
		announce()
		return printer.print(batch.Events)
	})
}

var errPrintedAll = errors.New("the limit has been reached")

// eventPrinter is shared by all pipelines.
type eventPrinter struct {
	mutex  sync.Mutex
	output *bufio.Writer
	screen term.Screen
	json   bool
	// left is how many more to print. It is 0 for no limit, and negative once that has been reached.
	left int
	// The columns only grow, since lines that are printed cannot be moved.
	widths [2]int
}

func (p *eventPrinter) print(events []*relay.Event) error {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for _, event := range events {
		if p.left < 0 {
			break
		}
		if p.left == 1 {
			p.left = -1
		} else if p.left > 0 {
			p.left--
		}
		fmt.Fprintln(p.output, p.line(event))
	}
	if err := p.output.Flush(); err != nil || p.left >= 0 {
		return err
	}
	return errPrintedAll
}

func (p *eventPrinter) line(event *relay.Event) string {
	if p.json {
		shown := *event
		if event.Fault != nil {
			shown.Headers = []relay.Header{{Name: "defect", Value: event.Err().Error()}}
		}
		return string(format.Envelope(&shown))
	}
	const widest, longestPayload = 40, 300
	cells := []term.Cell{{Text: event.AggregateType + " " + format.Text(event.AggregateID)}, {Text: event.Type, Style: term.Good}}
	line := p.screen.Paint(term.Faint, event.Time.UTC().Format("2006-01-02T15:04:05.000Z"))
	for i, cell := range cells {
		width := term.Width(cell.Text)
		p.widths[i] = max(p.widths[i], min(width, widest))
		line += "  " + p.screen.Paint(cell.Style, cell.Text) + strings.Repeat(" ", max(0, p.widths[i]-width))
	}
	payload := term.Cell{Text: string(event.Payload)}
	switch {
	case event.Fault != nil:
		payload = term.Cell{Text: "rejected: " + event.Err().Error(), Style: term.Bad}
	case !utf8.Valid(event.Payload):
		payload = term.Cell{Text: fmt.Sprintf("(%d bytes that are not text)", len(event.Payload)), Style: term.Faint}
	case p.screen.Live && utf8.RuneCount(event.Payload) > longestPayload:
		payload.Text = fmt.Sprintf("%.*s…", longestPayload, event.Payload)
	}
	return line + "  " + p.screen.Paint(term.Faint, event.ID) + "  " + p.screen.Paint(payload.Style, payload.Text)
}
