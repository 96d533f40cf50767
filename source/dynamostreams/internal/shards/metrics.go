package shards

import (
	"context"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
)

var (
	timeLeftMetric = relay.Metric{Name: "relay_stream_time_left_seconds",
		Help: "Time until the oldest record after the checkpoint may age out of the stream. It keeps falling while the sink is down."}
	throttlesMetric = relay.Metric{Name: "relay_stream_throttles_total",
		Help: "Calls to the stream or the table that were throttled. If it keeps rising, the stream has too many readers."}
	lateMetric = relay.Metric{Name: "relay_stream_late_changes_total",
		Help: "Changes from Kinesis that missed the reorder window, and may be out of order."}
	noEventsMetric = relay.Metric{Name: "relay_stream_no_event_found",
		Help: "1 while the route has read new items and has never found an event. The config may not fit the table."}
	shardsMetric   = relay.Metric{Name: "relay_stream_shards", Help: "Shards that are being read."}
	segmentsMetric = relay.Metric{Name: "relay_scan_segments_left", Help: "Segments of the table's first scan that are not finished."}
	readsMetric    = relay.Metric{Name: "relay_stream_reads_total", Help: "Calls of GetRecords."}
	repeatsMetric  = relay.Metric{Name: "relay_stream_repeats_dropped_total", Help: "Copies of a change that Kinesis held and relay dropped."}
	ignoredMetric  = relay.Metric{Name: "relay_stream_ignored_items_total", Help: "New items that were not events and held none."}
)

// watchTimeLeft has a goroutine of its own, since the time left matters most when the sink is down and nobody calls Next.
func (r *reader) watchTimeLeft(ctx context.Context) {
	var parsed *relay.Position
	var oldest stamp
	for {
		if committed := r.committed.Load(); committed != parsed {
			at, _ := parsePosition(*committed, r.config.Kind) // This reader has accepted or made it.
			parsed = committed
			oldest = at.oldestUnread()
		}
		r.reportTimeLeft(oldest)
		if !backoff.Sleep(ctx, min(r.config.Interval, time.Second)) {
			return
		}
	}
}

func (r *reader) reportTimeLeft(oldest stamp) {
	left := r.shared.retention.Load().period - r.client.service.Now().Sub(oldest.time())
	r.client.report(timeLeftMetric, max(0, left.Seconds()))
}

func (r *reader) countIgnored(item *record) {
	r.client.report(ignoredMetric, 1)
	if r.head.Batch == 0 && r.head.Ignored == 0 {
		r.head.Ignored = max(stampOf(item.arrived), 1)
	}
}

// warnOfNoEvents is for a config that does not fit the application, so that the route ignores every item of the table.
// It waits until the reader has caught up, since events may follow older items. A replay may well have no event.
func (r *reader) warnOfNoEvents() {
	const firstEventWait = 5 // seconds of the stream between the first item and the first event
	if r.options.Route == "" || r.head.End != nil {
		return
	}
	waited := r.reachedEnd() || r.caughtUp && r.head.Drained > r.head.Ignored+firstEventWait
	if r.head.Ignored == 0 || !r.buffer.empty() || !waited {
		r.client.report(noEventsMetric, 0)
		return
	}
	r.client.report(noEventsMetric, 1)
	r.noEventWarnings.Do(func() { r.options.Log.Warn(r.config.noEventsWarning(r.head.Ignored)) })
}

func (c *Config) noEventsWarning(since stamp) string {
	return "the route has ignored every new item since " + since.String() + ", and has found no event; " + c.Capture.Expects()
}
