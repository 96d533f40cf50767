package admin

import (
	"context"
	"errors"

	"github.com/relay/relay"
)

// mostPlans bounds readPlanned. Each new plan reads from another place than the one that has just moved.
const mostPlans = 4

// readPlanned reads an excerpt, and plans it again if it has a gap before its first event. A running route moves its slot,
// and retention prunes, between the planning and the reading. Only a gap that planning finds is a true one.
func (v View) readPlanned(ctx context.Context, excerpt *relay.Range, plan func() (relay.Range, error), visit func(relay.Batch) error) error {
	for plans := 1; ; plans++ {
		begun := false
		err := v.Read(ctx, *excerpt, Selection{}, func(batch relay.Batch) error {
			begun = begun || len(batch.Events) > 0
			return visit(batch)
		})
		if begun || plans == mostPlans || !errors.Is(err, relay.ErrGap) {
			return err
		}
		if *excerpt, err = plan(); err != nil {
			return err
		}
	}
}
