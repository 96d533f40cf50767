package admin

import (
	"context"
	"slices"
	"time"

	"github.com/relay/relay"
)

// sameCluster reports false if either cluster cannot be reached, unless the two sinks list a common broker.
func sameCluster(ctx context.Context, a, b relay.Compaction, timeout time.Duration) bool {
	if slices.ContainsFunc(a.Brokers(), func(broker string) bool { return slices.Contains(b.Brokers(), broker) }) {
		return true
	}
	id := a.ClusterID(ctx, timeout)
	return id != "" && id == b.ClusterID(ctx, timeout)
}
