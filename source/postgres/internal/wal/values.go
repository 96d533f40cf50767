package wal

import (
	"context"

	"github.com/relay/relay/source/postgres/internal/outbox"
)

// prepareConversion looks up what the stream does not say about the outbox's values.
func (c *outboxCapture) prepareConversion(ctx context.Context, layout *outboxLayout) (err error) {
	if layout.conversion.NeedsZone() {
		layout.conversion.Zone, err = outbox.FindZone(ctx, c.db, c.source.spec(), c.source.Timeout)
	}
	return err
}
