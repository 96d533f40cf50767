package integration

import (
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/internal/testkit"
)

func TestReplayIntoASinkResumesAfterThatSinkIsRenamed(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	d := deploy(t, printed, webhookAt(receiver))
	d.insert("a1", "b1")
	d.drain()
	var rejected atomic.Bool
	receiver.Fail(func(w http.ResponseWriter, _ *http.Request) bool {
		if rejected.Swap(true) {
			return false
		}
		w.WriteHeader(http.StatusUnprocessableEntity)
		return true
	})
	d.expect(1, "replay", "app/s1", "--from", "earliest", "--into", "s2")

	d.renameInConfig("s2", "hook")
	resumed := d.expect(0, "replay", "app/s1", "--from", "earliest", "--into", "hook")
	testkit.Check(t, contains(resumed.Output(), "Replayed 1 event of app/s1 into hook, after those of the earlier run"))
}
