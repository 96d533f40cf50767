package tablequeue

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/checkup"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// connectionsPerRoute are the reader's, the remover's and the store's.
const connectionsPerRoute = 3

// Examine is part of the adapter's features.
func (s *Source) Examine(ctx context.Context, report *relay.Report, usage relay.Usage) {
	c := checkup.New(report, s.Registry)
	defer c.DB.Close()
	if !c.Server(ctx, connectionsPerRoute*len(usage.Routes)) {
		return
	}
	c.State(ctx, usage)
	table, err := s.inspect(ctx, c.DB)
	usable := !c.Failed("table", err)
	if usable {
		c.Pass("table", "%s has the columns that `%s` needs", table.Name, s.ConsumedBy())
	} else if table == nil {
		return
	}
	rights := []checkup.Right{{Privilege: "SELECT", Purpose: "polling"}}
	if s.Progress == Mark {
		rights = append(rights, checkup.Right{Privilege: "UPDATE", Purpose: s.ConsumedBy()})
	}
	if s.Progress == Delete {
		rights = append(rights, checkup.Right{Privilege: "DELETE", Purpose: s.ConsumedBy()})
	} else if s.Retention > 0 {
		rights = append(rights, checkup.Right{Privilege: "DELETE", Purpose: "retention"})
	}
	c.Rights(ctx, []string{table.Name}, rights...)
	if c.Outbox(ctx, table.Name); !c.Prepared || !usable {
		return
	}
	if advice, err := s.rehearse(ctx, c.DB, table); !c.Failed("polling", err) {
		c.Advise("polling", advice, "every poll can use an index, and reads in the order of writing")
	}
	for _, route := range usage.Routes {
		var rival *string
		err := c.DB.Do(ctx, s.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "SELECT "+outbox.RivalSQL("$1", "$2", "$3"), table.Name, table.Origin, route).Scan(&rival)
		})
		if !c.Failed("table", err) {
			c.Failed("table", s.refuseRival(table, rival))
		}
	}
}
