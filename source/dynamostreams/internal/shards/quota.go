package shards

import (
	"time"

	"github.com/relay/relay"
)

// A Kinesis shard serves five reads a second, to all of its readers together.
const (
	// readSpacing keeps a source's readers to four of those reads.
	readSpacing = 250 * time.Millisecond
	// mostSharers keeps a page within the 10,000 records that Kinesis allows.
	mostSharers = 10
	// mostExtraPause is enough for five readers that do not know of each other.
	mostExtraPause = time.Second
)

// sharers is how many of this source's readers share a Kinesis shard's reads. Each reads that much less often, and takes larger pages.
func (f *fetcher) sharers() int {
	if !f.viaKinesis() {
		return 1
	}
	return min(max(int(f.readers.Load()), 1), mostSharers)
}

// kinesisPause is the shortest pause between two reads of a shard.
func (f *fetcher) kinesisPause() time.Duration {
	return time.Duration(f.sharers())*readSpacing + f.extraPause
}

// noteThrottling makes room for the readers that this source cannot count: other pipelines, instances and programs.
func (f *fetcher) noteThrottling(err error) {
	if err == nil {
		f.extraPause -= f.extraPause / 50
	} else if relay.ResultOf(err).Outcome == relay.Throttled {
		f.extraPause = min(f.extraPause+readSpacing, mostExtraPause)
	}
}
