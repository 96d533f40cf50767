package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/relay/relay/integration/testbed"
)

// rest leaves every route to the survivor, waits until it has caught up, and measures it.
// The writers go on, so each measurement is of the same process at the same work.
func (w *world) rest(ctx context.Context, baseline *usage) (usage, error) {
	if err := cmp.Or(w.setTimeouts(timeoutAtRest), w.victim.stopCleanly()); err != nil {
		return usage{}, err
	}
	for _, r := range routes {
		if err := w.survivor.awaitCaughtUp(ctx, r); err != nil {
			return usage{}, err
		}
	}
	w.journal.note("the survivor has caught up")
	if err := await(ctx, "each route has its source type, and no slot is left over", w.switchIsOver); err != nil {
		return usage{}, err
	}
	if baseline == nil {
		// A crash holds up the copying of slots for ten seconds, which a short run cannot spare.
		if err := await(ctx, "the standby is ready", w.readyToFailOver); err != nil {
			return usage{}, err
		}
	}
	return w.survivor.measure(ctx, baseline)
}

// endRest brings the victim back for a storm.
func (w *world) endRest() error { return cmp.Or(w.setTimeouts(timeoutInStorm), w.victim.start()) }

func (w *world) setTimeouts(timeout string) error {
	change := func(s *settings) { s.timeout = timeout }
	return cmp.Or(w.survivor.reload(change), w.victim.reload(change))
}

// awaitCaughtUp takes deliveries as the sign of life, since a reader that is stuck shows no lag.
func (i *instance) awaitCaughtUp(ctx context.Context, r route) error {
	const lagSeconds = 2 // DynamoDB's times are whole seconds.
	label, before := fmt.Sprintf("route=%q", r.nameIn(i.deployed())), -1.0
	return await(ctx, fmt.Sprintf("%s has caught up, with no fault left", r), func() error {
		lag, err := testbed.Metric(i.port, "relay_oldest_pending_age_seconds", label)
		if err != nil {
			return err
		}
		delivered, err := testbed.Metric(i.port, "relay_events_delivered_total", label)
		earlier := before
		switch before = delivered; {
		case err != nil:
			return err
		case earlier < 0 || delivered <= earlier:
			return fmt.Errorf("it stays at %.0f events", delivered)
		case lag > lagSeconds:
			return fmt.Errorf("it is %.0f s behind", lag)
		}
		return nil
	})
}
