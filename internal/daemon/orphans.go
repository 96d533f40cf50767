package daemon

import (
	"context"
	"time"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/matching"
)

func (d *Daemon) watchOrphans(ctx context.Context, configuration config.Config) {
	for watching := true; watching; watching = d.awaitTick(ctx, 10*time.Minute, "orphans") {
		if count := admin.ReportOrphans(ctx, matching.New(configuration).Config(ctx), d.host.Holder, d.log); ctx.Err() == nil {
			d.orphans.Store(int64(count))
		}
	}
}
