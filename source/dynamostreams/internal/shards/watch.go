package shards

import (
	"context"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

var (
	timeLeftMetric  = relay.Metric{Name: "relay_stream_time_left_seconds", Help: "Time until the oldest record after the checkpoint may age out of the stream. It keeps falling while the sink is down."}
	shardsMetric    = relay.Metric{Name: "relay_stream_shards", Help: "Shards that are being read."}
	segmentsMetric  = relay.Metric{Name: "relay_scan_segments_left", Help: "Segments of the table's first scan that are not finished."}
	readsMetric     = relay.Metric{Name: "relay_stream_reads_total", Help: "Calls of GetRecords."}
	throttlesMetric = relay.Metric{Name: "relay_stream_throttles_total", Help: "Calls to the stream or the table that were throttled. If it keeps rising, the stream has too many readers."}
	repeatsMetric   = relay.Metric{Name: "relay_stream_repeats_dropped_total", Help: "Copies of a change that Kinesis held and relay dropped."}
	lateMetric      = relay.Metric{Name: "relay_stream_late_changes_total", Help: "Changes from Kinesis that missed the reorder window, and may be out of order."}
)

// Commit implements relay.Reader.
func (r *Reader) Commit(committed relay.Committed) { r.confirmed.Store(&committed.Position) }

// Features implements relay.Reader.
func (*Reader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }

// watch reports the time left. It matters most when the sink is down and nobody calls Next.
func (r *Reader) watch(ctx context.Context) {
	var parsed *relay.Position
	var oldest stamp
	for more := true; more; more = backoff.Sleep(ctx, min(r.Interval, time.Second)) {
		if confirmed := r.confirmed.Load(); confirmed != parsed {
			at, _ := parsePosition(*confirmed, r.Kind) // This reader has accepted or made it.
			parsed, oldest = confirmed, at.oldestOwed()
		}
		r.reportTimeLeft(oldest)
	}
}

func (r *Reader) reportTimeLeft(oldest stamp) {
	left := r.retention.Load().period - r.service.Now().Sub(oldest.time())
	r.report(timeLeftMetric, max(0, left.Seconds()))
}

// ledger counts the positions that the route holds: one for each batch after
// its checkpoint. With many shards and one stuck event they would outgrow the
// buffer, so batches get rarer as they add up, and at the limit reading waits.
type ledger struct {
	// sizes are those of the batches after the one numbered confirmed.
	confirmed    uint64
	sizes        []int
	bytes, limit int
}

func (l *ledger) add(at relay.Position) {
	l.sizes, l.bytes = append(l.sizes, len(at)), l.bytes+len(at)
}

func (l *ledger) confirm(at relay.Position) {
	var batch uint64
	_, _ = fmt.Sscanf(string(at), `{"batch":%d`, &batch) // Zero confirms nothing.
	for ; l.confirmed < batch && len(l.sizes) > 0; l.confirmed++ {
		l.bytes, l.sizes = l.bytes-l.sizes[0], l.sizes[1:]
	}
}

func (l *ledger) full() bool { return l.bytes >= l.limit }

// pause is how long events gather before the next batch, unless they fill it.
func (l *ledger) pause(positionBytes int) time.Duration {
	const perByte, longest = 200 * time.Nanosecond, 2 * time.Second
	used := float64(l.bytes) / float64(l.limit)
	return min(longest, time.Duration(positionBytes)*perByte+time.Duration(used*used*used*float64(longest)))
}
