package cli

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// leastMemoryLimit leaves one route with a full buffer room to work in.
const leastMemoryLimit = 56 << 20

// limitMemory lets a large heap grow by two fifths between collections, where Go would let it double, and lets a small
// heap use all of leastMemoryLimit. debug.SetGCPercent(40) would collect a small heap far more often, and a fixed
// limit would make the collector spin once the live heap came near it.
func limitMemory() {
	if os.Getenv("GOMEMLIMIT") == "" && os.Getenv("GOGC") == "" {
		followLiveHeap([]metrics.Sample{
			{Name: "/gc/heap/live:bytes"},
			{Name: "/memory/classes/total:bytes"},
			{Name: "/memory/classes/heap/released:bytes"},
			{Name: "/memory/classes/heap/free:bytes"},
			{Name: "/memory/classes/heap/objects:bytes"},
		})
	}
}

// followLiveHeap sets the memory limit, and arranges to run again after the next collection.
func followLiveHeap(samples []metrics.Sample) {
	metrics.Read(samples)
	bytes := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	live := bytes(0)
	outsideHeap := bytes(1) - bytes(2) - bytes(3) - bytes(4) // The total, less the three classes of the heap.
	debug.SetMemoryLimit(max(leastMemoryLimit, live*7/5+outsideHeap))
	// The new object is garbage at once, so the next collection runs its cleanup.
	runtime.AddCleanup(new(*int), followLiveHeap, samples)
}
