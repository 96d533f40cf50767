package integration

import (
	"strings"
	"testing"

	"github.com/relay/relay/internal/testkit"
)

func TestReplayParksAHugeEventAndSendsItOnceItFits(t *testing.T) {
	t.Parallel()
	for name, only := range onlyInTheWAL {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := deployHugeRow(t, streaming, only.keys)
			limited, roomy := streaming(h.URL)+only.keys+", max_event_size: 64KiB", streaming(h.URL)+only.keys
			h.drain()
			h.expect(0, "checkpoint", "save", "app/s1", "saved")
			h.write(only.statement)
			h.configure(roomy, printed)
			h.drain()

			h.configure(limited, printed)
			h.relay = h.expect(1, "replay", "app/s1", "--from", "saved")
			testkit.Check(t, contains(h.relay.Log(), "the rest was sent, but 2 events"))
			h.awaitSent("b1")
			h.configure(roomy, printed)
			h.relay = h.expect(0, "replay", "app/s1", "--from", "saved")
			h.awaitSent("a1 a2")
			if h.expectWholePayload(); strings.Count(h.relay.Output(), `"replay":"replay-`) != 2 {
				t.Error("the events lack the header replay")
			}
		})
	}
}
