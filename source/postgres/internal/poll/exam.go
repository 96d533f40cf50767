package poll

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/exam"
	"github.com/relay/relay/source/postgres/internal/checkup"
)

// connectionsPerRoute are the reader's and the store's.
const connectionsPerRoute = 2

// Examine implements exam.Source.
func (s *Source) Examine(ctx context.Context, report *exam.Report, usage exam.Usage) {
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

// ExamineRoute implements exam.Source. A polling route has nothing but its checkpoint.
func (s *Source) ExamineRoute(context.Context, *exam.Report, string, relay.Position) {}
