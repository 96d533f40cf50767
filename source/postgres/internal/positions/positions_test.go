package positions

import (
	"testing"

	"github.com/relay/relay"
)

func TestKindOfKnowsAPositionThatCannotBeDecoded(t *testing.T) {
	for position, want := range map[relay.Position]string{
		``:                                     "",
		`{}`:                                   "",
		`{"kind":"postgres-poll","version":1}`: Cursor,
		`{"kind":"postgres-wal","version":2}`:  WAL,
		`{"kind":"postgres-wal","version":1,"lsn":false}`: WAL,
	} {
		if got := KindOf(position); got != want {
			t.Errorf("%s has the kind %q, want %q", position, got, want)
		}
	}
}
