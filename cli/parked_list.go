package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"strconv"
	"time"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

func parkedListLines(totals admin.ParkedTotals, unlisted admin.Unlisted) (lines []string) {
	switch {
	case totals.Events > 0:
		lines = append(lines, parkedTable(term.Of(os.Stdout), totals))
	case unlisted.Others > 0:
		lines = append(lines, "No parked event matches, of "+countOf(unlisted.Others, "parked event")+".")
	case unlisted.Filtered == 0:
		lines = append(lines, "Nothing is parked.")
	}
	if unlisted.Filtered > 0 {
		lines = append(lines, "Not shown: "+countOf(unlisted.Filtered, "parked event")+
			" that the filter now leaves out. The route drops them when it retries them.")
	}
	if unlisted.Deferred > 0 {
		lines = append(lines, "Not shown: "+countOf(unlisted.Deferred, "deferred event")+
			", which the route sends by itself once it can. Add --deferred to list them.")
	}
	return lines
}

// parkedListJSON is the form of what printParkedJSON prints.
type parkedListJSON struct {
	Entries []admin.ParkedEvent `json:"entries"`
	admin.Unlisted
}

// printParkedJSON prints a long list as it reads it. After an error in such a list, the JSON has no end.
func printParkedJSON(ctx context.Context, client *admin.Client, routes []string, selection admin.ParkedSelection) error {
	const opening, buffered = `{"entries":[`, 1 << 20
	output := jsonOutput{os.Stdout}
	text := bytes.NewBufferString(opening)
	separator := ""
	unlisted, err := client.EachParked(ctx, routes, selection, func(event admin.ParkedEvent) error {
		entry, err := json.Marshal(event)
		text.WriteString(separator)
		text.Write(entry)
		separator = ","
		if err == nil && text.Len() >= buffered {
			_, err = text.WriteTo(output)
		}
		return err
	})
	if err != nil {
		return err
	}
	empty, _ := json.Marshal(parkedListJSON{[]admin.ParkedEvent{}, unlisted}) // It has only numbers.
	text.Write(empty[len(opening):])
	text.WriteByte('\n')
	_, err = text.WriteTo(output)
	return err
}

// parkedTable has a row for each aggregate. It has the column STATE only if an event is deferred.
func parkedTable(screen term.Screen, totals admin.ParkedTotals) string {
	row := func(style term.Style, route, id, aggregate, state string, rest ...string) []term.Cell {
		texts := []string{route, id, aggregate}
		if totals.Deferred > 0 {
			texts = append(texts, state)
		}
		return term.Cells(style, append(texts, rest...)...)
	}
	rows := [][]term.Cell{row(term.Heading, "ROUTE", "ID", "AGGREGATE", "STATE", "EVENTS", "SINCE", "REASON")}
	for _, aggregate := range totals.Aggregates {
		first := aggregate.First
		rows = append(rows, row(term.Plain, first.Route, first.ID, first.AggregateType+" "+first.AggregateID, storedState(first),
			strconv.Itoa(aggregate.Events), first.ParkedAt.Format(time.RFC3339), first.Reason))
	}
	return screen.Table(rows)
}

func storedState(event admin.ParkedEvent) string {
	if event.Deferred {
		return "deferred"
	}
	return "parked"
}
