package admin

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/lease"
)

// awaitNoInstance is awaitNoHolder for the route itself. A standby writes nothing while it waits, so a free
// lease shows that no instance has the route only after a standby has had the time to take it.
func (t Timeline) awaitNoInstance(ctx context.Context) (relay.RouteRecord, error) {
	first, _ := t.load(ctx, t.Key) // The next call meets any error again.
	record, err := t.awaitNoHolder(ctx, t.Key)
	if err != nil || record.Holder != "" || record.Position == "" {
		return record, err
	}
	store := t.Stores(t.Key)
	defer store.Close()
	deadline := time.Now().Add(lease.TakeoverTime(record.Notes, first.Holder != ""))
	for late := false; !late && record.Holder == ""; {
		if !backoff.Sleep(ctx, 100*time.Millisecond) {
			return record, context.Cause(ctx)
		}
		late = time.Now().After(deadline)
		// A damaged record comes with an error, and can still be dropped.
		if record, err = store.Load(ctx); err != nil && record.Renewal == "" {
			return record, err
		}
	}
	return record, nil
}
