package poll

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/checkup"
)

// connectionsPerRoute are the reader's and the store's.
const connectionsPerRoute = 2

// Examine is part of the adapter's features.
func (s *Source) Examine(ctx context.Context, report *relay.Report, usage relay.Usage) {
	c := checkup.New(report, s.Slots)
	defer c.DB.Close()
	if !c.Server(ctx, connectionsPerRoute*len(usage.Routes)) {
		return
	}
	c.State(ctx, usage)
	table, err := s.Inspect(ctx, c.DB)
	if !c.Failed("table", err) {
		c.Pass("table", "%s has the columns and the sequence that polling needs", table.Name)
	}
	if table.Name == "" {
		return
	}
	if err == nil || len(table.Advice) > 0 {
		c.Advise("polling", table.Advice, "every poll can use an index, and reads in the order of writing")
	}
	rights := []checkup.Right{{Privilege: "SELECT", Purpose: "polling"}}
	if s.Age > 0 {
		rights = append(rights, checkup.Right{Privilege: "DELETE", Purpose: "retention"})
	}
	c.Rights(ctx, []string{table.Name}, rights...)
	c.Outbox(ctx, table.Name)
	s.examineDeletes(ctx, report, c.DB, table)
}

// ExamineRoute is part of the adapter's features. A polling route has nothing but its checkpoint.
func (s *Source) ExamineRoute(context.Context, *relay.Report, string, relay.Position) {}
