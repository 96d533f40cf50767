package cli

import (
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/relay/relay/internal/testkit"
)

func TestTheMemoryLimitFollowsWhatIsLive(t *testing.T) {
	t.Setenv("GOGC", "")
	t.Setenv("GOMEMLIMIT", "")
	limit := func() int64 {
		runtime.GC()
		return debug.SetMemoryLimit(-1)
	}
	limitMemory()
	held := make([]byte, 200<<20)
	testkit.Eventually(t, "the limit makes room", func() bool { return limit() > 280<<20 })
	runtime.KeepAlive(held)
	testkit.Eventually(t, "the limit comes down", func() bool { return limit() == leastMemoryLimit })
}
