package cli

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// leastMemoryLimit leaves one route with a full buffer room to work in.
const leastMemoryLimit = 56 << 20

// limitMemory lets a large heap grow by two fifths between collections, where Go would let it
// double. The limit follows what is live, so unlike a fixed one it never makes the collector spin.
func limitMemory() {
	if os.Getenv("GOMEMLIMIT") == "" && os.Getenv("GOGC") == "" {
		followLiveHeap([]metrics.Sample{
			{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/total:bytes"},
			{Name: "/memory/classes/heap/released:bytes"}, {Name: "/memory/classes/heap/free:bytes"}, {Name: "/memory/classes/heap/objects:bytes"},
		})
	}
}

// followLiveHeap runs again after each collection.
func followLiveHeap(samples []metrics.Sample) {
	metrics.Read(samples)
	bytes := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	overhead := bytes(1) - bytes(2) - bytes(3) - bytes(4)
	debug.SetMemoryLimit(max(leastMemoryLimit, bytes(0)*7/5+overhead))
	runtime.AddCleanup(new(*int), followLiveHeap, samples)
}
