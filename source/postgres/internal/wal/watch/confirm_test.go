package watch

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/wal/position"
)

func stubAt(ordinal uint64, commit position.LSN, change func(*position.ChangeRef)) relay.ParkedStub {
	ref := position.ChangeRef{Slot: "slot", Database: "1/2", Commit: commit}
	if change != nil {
		change(&ref)
	}
	return relay.ParkedStub{Ordinal: ordinal, Ref: ref.String()}
}

func newConfirmer() *confirmer {
	c := &confirmer{stored: 100, hold: Hold{Slot: "slot", Database: "1/2", ParkedBefore: 5}}
	c.observe(observation{slotAt: 100})
	return c
}

func (c *confirmer) expect(t *testing.T, want position.LSN) {
	t.Helper()
	if c.confirmed != want {
		t.Errorf("confirmed %d, want %d", c.confirmed, want)
	}
}

func TestOnlyAnEventThatThisSlotHasHoldsIt(t *testing.T) {
	for name, test := range map[string]struct {
		stub relay.ParkedStub
		want position.LSN
	}{
		"of this slot":         {stubAt(6, 150, nil), 150},
		"of the first release": {stubAt(6, 150, func(ref *position.ChangeRef) { ref.Database = "" }), 150},
		"at the slot":          {stubAt(6, 100, nil), 100},
		"past the checkpoint":  {stubAt(6, 250, nil), 200},
		"already passed":       {stubAt(6, 99, nil), 200},
		"of an earlier slot":   {stubAt(5, 150, nil), 200},
		"of another slot":      {stubAt(6, 150, func(ref *position.ChangeRef) { ref.Slot = "slot2" }), 200},
		"of another database":  {stubAt(6, 150, func(ref *position.ChangeRef) { ref.Database = "1/3" }), 200},
		"in a table":           {relay.ParkedStub{Ordinal: 6, Ref: position.RowRef{Slot: "slot", At: 150}.String()}, 200},
		"in the outbox":        {relay.ParkedStub{Ordinal: 6, Ref: "150"}, 200},
	} {
		t.Run(name, func(t *testing.T) {
			c := newConfirmer()
			c.commit(200, []relay.ParkedStub{test.stub})
			c.expect(t, test.want)
		})
	}
}

func TestSlotFollowsAStubFromReadingToRelease(t *testing.T) {
	first, second := stubAt(7, 150, nil), stubAt(6, 180, nil)
	c := newConfirmer()
	c.commit(150, nil) // The first stub has been read, and is not parked yet.
	c.expect(t, 150)
	c.commit(200, []relay.ParkedStub{second, first})
	c.observe(observation{slotAt: 150})
	c.expect(t, 150)
	c.commit(150, nil) // An older checkpoint that is reported late says nothing of the stubs.
	c.expect(t, 150)
	c.commit(200, []relay.ParkedStub{second})
	c.expect(t, 180)
	c.commit(200, nil)
	c.expect(t, 200)
}

func TestPacedSlotWaitsUntilTheStandbysHaveTheCheckpoint(t *testing.T) {
	c := newConfirmer()
	look := func(flushed position.LSN, replicated uint64, newPin bool) {
		c.observe(observation{confirmable: c.confirmable(), flushed: flushed, slotAt: c.confirmed, replicated: &replicated, newPin: newPin})
	}
	look(110, 110, false)
	c.commit(200, nil)
	look(210, 110, false)
	look(220, 209, false)
	c.expect(t, 100)
	look(230, 210, true)
	c.expect(t, 100)
	look(230, 210, false)
	c.expect(t, 200)
}
