package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

// largePin is the WAL from which a saved checkpoint is worth a warning.
const largePin = 1 << 30

func examinePins(ctx context.Context, report *relay.Report, line admin.Timeline) {
	const check = "saved"
	view, err := line.View(ctx)
	if report.Failed(check, err) {
		return
	}
	for _, kept := range view.Kept {
		cost, err := line.Cost(ctx, kept)
		holds := "nothing"
		if cost.WALBytes != nil {
			holds = term.Size(*cost.WALBytes) + " of WAL"
		} else if cost.Rows != nil {
			holds = fmt.Sprintf("about %d rows", *cost.Rows)
		}
		left, drop := time.Until(kept.Expires), fmt.Sprintf("run `relay checkpoint drop %s %s`", line.Name, kept.Name)
		switch {
		case report.Failed(check, err):
		case kept.Runner != "":
			report.Pass(check, "%s is being run by %s", kept.Name, kept.Runner)
		case kept.IsReplay():
			report.Warn(check, "a replay was interrupted, and holds back any retention; resume it with `%s`, or %s", kept.Command, drop)
		case cost.Lost != "":
			report.Warn(check, "checkpoint %s is lost (%s); %s", kept.Name, cost.Lost, drop)
		case left <= 0:
			report.Warn(check, "checkpoint %s has expired, but holds %s until an instance drops it; %s", kept.Name, holds, drop)
		case cost.WALBytes != nil && *cost.WALBytes >= largePin:
			report.Warn(check, "checkpoint %s holds %s, and will hold more for %s; unless you need it, %s", kept.Name, holds, term.Span(left), drop)
		default:
			report.Pass(check, "checkpoint %s holds %s, and expires in %s", kept.Name, holds, term.Span(left))
		}
	}
}
