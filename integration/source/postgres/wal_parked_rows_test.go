package postgres_test

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

func TestOversizeSnapshotRowIsFollowedToItsNewKey(t *testing.T) {
	for _, restarted := range []bool{false, true} {
		onWAL(t, "CREATE TABLE a (id int PRIMARY KEY, big text); INSERT INTO a VALUES (1, "+toasted+")", func(w *wal) {
			config := changesOf("a")
			config.MaxEventSize = 2000
			w.begin(config, relay.Earliest)
			stub := w.expect("snapshot")[0]
			if restarted {
				w.close()
				w.parked = []relay.ParkedStub{{Ordinal: 1, Ref: stub.Ref()}}
			}
			w.Exec("UPDATE a SET id = 2; UPDATE a SET id = 3")
			moved := w.expect("delete insert delete insert")[3]
			if moved.Fault == nil {
				w.t.Fatalf("the row was sent under its new key as %s", moved.Payload)
			}
			w.configure(changesOf("a"))
			testkit.Check(w.t, w.tryOpen())
			w.expectRebuilt("a", []*relay.Event{w.reload(moved)})
		})
	}
}
