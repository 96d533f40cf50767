package route_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/internal/backoff"
)

var (
	seedsFlag = flag.Uint64("seeds", 0, "how many seeds to simulate, with a summary at the end")
	fromFlag  = flag.Uint64("from", 1, "the first of those seeds")
	seedFlag  = flag.Uint64("seed", 0, "simulate this seed alone, and print its trace")
)

const (
	usualSeeds, seedsUnderRace, seedsWhenShort = 3000, 150, 300
	// replays is how often a seed that is run alone is tried, since it does not decide everything.
	replays = 100
)

// mustReach is what a thousand seeds have to bring about, or they prove less than they seem to.
var mustReach = []string{
	"takeovers", "writes of a deposed leader refused", "calls landed after a takeover", "repeats",
	"events parked", "events deferred", "problem lists checked", "stubs listed to a reader", "events unparked", "dead letters", "breakers opened", "halts",
	"transactions found committed", "transactions found aborted",
}

// TestSimulation is described in docs/internals/simulation.md.
func TestSimulation(t *testing.T) {
	seeds := prepareToSimulate(t)
	if *seedFlag != 0 {
		replay(t, *seedFlag)
		return
	}
	total := map[string]int{}
	for seed := *fromFlag; seed < *fromFlag+seeds; seed++ {
		s := runSeed(t, seed)
		if s.verdict != "" {
			t.Fatalf("%s\nseed %d: %s\nrun it again with: make sim SEED=%[2]d", s.story(), seed, s.verdict)
		}
		for what, count := range s.counts {
			total[what] += count
		}
	}
	for _, what := range slices.Concat(mustReach, names(allFaults)) {
		if seeds >= 1000 && total[what] == 0 {
			t.Errorf("%d seeds had no %s", seeds, what)
		}
	}
	if *seedsFlag != 0 {
		fmt.Printf("Seeds %d to %d passed, with:\n", *fromFlag, *fromFlag+seeds-1)
		for _, what := range slices.Sorted(maps.Keys(total)) {
			fmt.Printf("%12d %s\n", total[what], what)
		}
	}
}

// A seed that seldom gave the same run twice would be of little use to whoever has to find a bug.
func TestMostSeedsRepeatTheirRun(t *testing.T) {
	seeds, same := prepareToSimulate(t)/30, uint64(0)
	for seed := uint64(1); seed <= seeds; seed++ {
		if first, second := runSeed(t, seed), runSeed(t, seed); first.outline() == second.outline() {
			same++
		}
	}
	if t.Logf("%d of %d seeds gave the same run twice", same, seeds); same < seeds/2 && !underRace() {
		t.Error("something that the seed does not decide has crept in")
	}
}

// prepareToSimulate takes away the chance that can be taken away, and returns how many seeds to run.
func prepareToSimulate(t *testing.T) uint64 {
	jitter := backoff.Jitter
	t.Cleanup(func() { backoff.Jitter = jitter })
	backoff.Jitter = func(ceiling time.Duration) time.Duration {
		return upTo(rand.New(rand.NewPCG(uint64(time.Now().UnixNano()), uint64(ceiling))), ceiling)
	}
	seeds := uint64(seedsUnderRace)
	if !underRace() {
		threads, garbage := runtime.GOMAXPROCS(1), debug.SetGCPercent(800)
		t.Cleanup(func() {
			runtime.GOMAXPROCS(threads)
			debug.SetGCPercent(garbage)
		})
		seeds = usualSeeds
	}
	if *seedsFlag != 0 {
		return *seedsFlag
	}
	if testing.Short() {
		return min(seeds, seedsWhenShort)
	}
	return seeds
}

func underRace() bool {
	build, known := debug.ReadBuildInfo()
	return known && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// runSeed uses a subtest, so that a hang or a leaked goroutine names its seed.
func runSeed(t *testing.T, seed uint64) (s *sim) {
	t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
		simulate(t, func(w *world) {
			s = newSim(w, seed)
			s.run()
		})
	})
	if s == nil {
		return &sim{} // The flag -run has left it out.
	}
	return s
}

func replay(t *testing.T, seed uint64) {
	var shown *sim
	failures, outlines := 0, map[string]bool{}
	for range replays {
		s := runSeed(t, seed)
		if outlines[s.outline()] = true; s.verdict != "" {
			failures++
		}
		if shown == nil || shown.verdict == "" {
			shown = s
		}
	}
	fmt.Printf("%s\nSeed %d failed %d of %d times, in %d different runs.\n", shown.story(), seed, failures, replays, len(outlines))
	if failures > 0 {
		t.Errorf("seed %d: %s", seed, shown.verdict)
	}
}

// line is one of a trace. It is formatted only if somebody is to read it.
type line struct {
	at          time.Duration
	who, format string
	arguments   []any
}

func (s *sim) note(who, format string, arguments ...any) {
	if s.verdict == "" {
		s.trace = append(s.trace, line{time.Since(s.began), who, format, arguments})
	}
}

// story is the trace, up to the first thing that was wrong.
func (s *sim) story() string {
	var text strings.Builder
	for _, l := range s.trace {
		fmt.Fprintf(&text, "\n%11.6f %-4s %s", l.at.Seconds(), l.who, fmt.Sprintf(l.format, l.arguments...))
	}
	return text.String()
}

// outline is equal for runs in which the same events arrived and the same checkpoints were stored, at the same times.
func (s *sim) outline() string {
	var text strings.Builder
	for _, l := range s.trace {
		if l.format == publishedLine || l.format == storedLine {
			fmt.Fprintln(&text, l.at, l.who, l.arguments)
		}
	}
	return text.String()
}
