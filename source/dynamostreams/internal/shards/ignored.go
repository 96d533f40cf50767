package shards

import (
	"time"

	"github.com/relay/relay"
)

// A table may hold other items beside its events, and those are ignored. If the config does not
// fit the application, then every item is ignored, so a route says when it has found no event at all.

var (
	ignoredMetric  = relay.Metric{Name: "relay_stream_ignored_items_total", Help: "New items that were not events and held none."}
	noEventsMetric = relay.Metric{Name: "relay_stream_no_event_found", Help: "1 while the route has read new items and has never found an event. The config may not fit the table."}
)

const (
	// firstEventWait is how many seconds of the stream may lie between the first item and the first event without a warning.
	firstEventWait = 5
	warnEvery      = 10 * time.Minute
)

func (r *Reader) noteIgnored(item *record) {
	r.report(ignoredMetric, 1)
	if r.head.Batch == 0 && r.head.Ignored == 0 {
		r.head.Ignored = max(stampOf(item.arrived), 1)
	}
}

// warnOfNoEvents waits until the reader has caught up, since events may follow older items. A replay may well have none.
func (r *Reader) warnOfNoEvents() {
	if r.options.Route == "" || r.start.Stretch != nil {
		return
	}
	waited := r.reachedEnd() || r.caughtUp && r.head.Drained > r.head.Ignored+firstEventWait
	if r.head.Ignored == 0 || r.hold.Len() > 0 || !waited {
		r.report(noEventsMetric, 0)
		return
	}
	r.report(noEventsMetric, 1)
	if time.Now().After(r.nextWarning) {
		r.nextWarning = time.Now().Add(warnEvery)
		r.options.Log.Warn(r.noEventFound(r.head.Ignored))
	}
}

func (s *Source) noEventFound(since stamp) string {
	return "the route has ignored every new item since " + since.String() + ", and has found no event; " + s.Capture.Expects()
}
