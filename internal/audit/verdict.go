package audit

import (
	"context"
	"errors"
	"hash/maphash"
	"math"
	"slices"

	"github.com/relay/relay"
)

const (
	maxSamples = 10
	// maxEventsPerID bounds the events that may share one id and still be told apart.
	maxEventsPerID = 10_000
)

// Limits say what the source or the sink may lack without any guarantee being broken.
type Limits struct {
	// Omissions and Unordered are the source's; see relay.Range.
	Omissions relay.Omissions
	Unordered bool
	// Coverage is each destination's.
	Coverage map[string]relay.Coverage
}

// Verdict counts events, apart from Messages, Extra, Repeated, Replayed and Older, which count messages.
type Verdict struct {
	Expected   int64 `json:"expected"`
	Messages   int64 `json:"messages"`
	Missing    int64 `json:"missing"`
	Extra      int64 `json:"extra"`
	Repeated   int64 `json:"repeated"`
	OutOfOrder int64 `json:"out_of_order"`
	Parked     int64 `json:"parked"`
	Replayed   int64 `json:"replayed"`
	// Like Parked, these are absent from the sink for a known reason, and are not Missing.
	Deferred     int64 `json:"deferred"`
	Skipped      int64 `json:"skipped"`
	DeadLettered int64 `json:"dead_lettered"`
	Expired      int64 `json:"expired"`
	// Dropped are absent from a destination that may have dropped them, and Older are older than the source's history.
	Dropped int64   `json:"dropped_by_sink"`
	Older   int64   `json:"older_than_history"`
	Samples Samples `json:"samples"`
}

// Samples has the first few of each finding.
type Samples struct {
	Missing    []Sample `json:"missing"`
	Extra      []Sample `json:"extra"`
	Repeated   []Sample `json:"repeated"`
	OutOfOrder []Sample `json:"out_of_order"`
}

// Passed reports that no guarantee was found broken. Delivery is at least once, so a repeat breaks none.
func (v Verdict) Passed() bool { return v.Missing == 0 && v.Extra == 0 && v.OutOfOrder == 0 }

func (v *Verdict) counter(why Unsent) *int64 {
	return [unsentCount]*int64{Parked: &v.Parked, Deferred: &v.Deferred, Skipped: &v.Skipped, Expired: &v.Expired, DeadLettered: &v.DeadLettered}[why]
}

// comparison is one call of Compare.
type comparison struct {
	ledger  *Ledger
	limits  Limits
	verdict Verdict
	// deliveries has each event's first message, and unknown the messages of no known event.
	deliveries, unknown sorter
	// firstKnown has the serial number of each log's first message of a known event.
	firstKnown []uint64
	// current is the id whose entries are being matched.
	current idTally
	// last is the newest event that has been delivered in the stream whose order is being checked.
	last delivery
}

// idTally has the events that share one id, and counts that id's other entries.
type idTally struct {
	idHash              [2]uint64
	events              []entry
	delivered, replayed int
	unsent              [unsentCount]int
}

// delivery is an event's first message. Its fields are in the order in which they sort.
type delivery struct {
	// stream is a hash of the event's aggregate and the message's log.
	stream, messageSerial, eventSerial uint64
	event, message                     detailsRef
}

func (d delivery) row() row {
	return row{d.stream, d.messageSerial, d.eventSerial, uint64(d.event), uint64(d.message)}
}

func deliveryOf(r row) delivery {
	return delivery{stream: r[0], messageSerial: r[1], eventSerial: r[2], event: detailsRef(r[3]), message: detailsRef(r[4])}
}

// Compare matches the messages with the events. The ledger cannot be used afterwards.
func (l *Ledger) Compare(ctx context.Context, limits Limits) (Verdict, error) {
	c := &comparison{
		ledger:     l,
		limits:     limits,
		verdict:    Verdict{Samples: Samples{Missing: []Sample{}, Extra: []Sample{}, Repeated: []Sample{}, OutOfOrder: []Sample{}}},
		deliveries: sorter{runLength: l.entries.runLength},
		unknown:    sorter{runLength: l.entries.runLength},
		firstKnown: slices.Repeat([]uint64{math.MaxUint64}, len(l.logs)),
	}
	defer c.deliveries.close()
	defer c.unknown.close()
	pass := func(rows *sorter, visit func(row) error) error {
		return rows.each(func(r row) error { return errors.Join(context.Cause(ctx), visit(r)) })
	}
	err := l.details.writer.Flush()
	if err == nil {
		err = errors.Join(pass(&l.entries, c.match), c.finishID())
	}
	if err == nil {
		err = pass(&c.unknown, c.checkUnknown)
	}
	if err == nil && !limits.Unordered {
		err = pass(&c.deliveries, c.checkOrder)
	}
	return c.verdict, err
}

// count adds one to a finding, and a sample if there is room.
func (c *comparison) count(count *int64, samples *[]Sample, refs ...detailsRef) error {
	*count++
	if len(*samples) == maxSamples {
		return nil
	}
	sample, err := c.ledger.sample(refs...)
	*samples = append(*samples, sample)
	return err
}

// match takes the entries in order, so each id's events come before its messages.
func (c *comparison) match(r row) error {
	e := entryOf(r)
	id := &c.current
	if e.idHash != id.idHash {
		if err := c.finishID(); err != nil {
			return err
		}
		*id = idTally{idHash: e.idHash, events: id.events[:0]}
	}
	switch e.kind {
	case liveMessage, replayedMessage:
		return c.matchMessage(e)
	case unsentEvent:
		id.unsent[e.group]++
		return nil
	}
	if e.kind == optionalEvent && len(id.events) > 0 && id.events[0].group == e.group {
		return nil // Two readings of the source have overlapped.
	}
	if len(id.events) == maxEventsPerID {
		return errors.New("more than 10,000 events have the same id, so their messages cannot be told apart")
	}
	id.events = append(id.events, e)
	return nil
}

// matchMessage pairs an id's messages with its events in order, since a writer may use an id twice.
func (c *comparison) matchMessage(message entry) error {
	id := &c.current
	c.verdict.Messages++
	if len(id.events) == 0 {
		return c.unknown.add(message.row())
	}
	if message.kind == replayedMessage {
		id.replayed++
		c.verdict.Replayed++
		return nil
	}
	log := message.group
	c.firstKnown[log] = min(c.firstKnown[log], message.serial)
	event := id.events[0]
	if id.delivered == len(id.events) {
		return c.count(&c.verdict.Repeated, &c.verdict.Samples.Repeated, event.details, message.details)
	}
	id.delivered++
	if len(id.events) > 1 {
		return nil // Which event this message is for can only be guessed, so its order is not checked.
	}
	stream := maphash.Comparable(c.ledger.seeds[0], [2]uint64{event.group, log})
	first := delivery{stream: stream, messageSerial: message.serial, eventSerial: event.serial, event: event.details, message: message.details}
	return c.deliveries.add(first.row())
}

// finishID counts the current id's expected events, and explains those that have no message.
func (c *comparison) finishID() error {
	id := c.current
	sent := id.delivered + id.replayed
	for i, event := range id.events {
		if event.kind != expectedEvent {
			break
		}
		c.verdict.Expected++
		if i < sent {
			continue
		}
		if why := slices.IndexFunc(id.unsent[:], func(count int) bool { return count > 0 }); why >= 0 {
			id.unsent[why]--
			*c.verdict.counter(Unsent(why))++
			continue
		}
		dropped, err := c.mayBeDropped(event.details)
		if dropped {
			c.verdict.Dropped++
		} else if err == nil {
			err = c.count(&c.verdict.Missing, &c.verdict.Samples.Missing, event.details)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// mayBeDropped reports whether the sink's own rules may have dropped an event. It relies on an event's being stored after it was written.
func (c *comparison) mayBeDropped(event detailsRef) (bool, error) {
	d, err := c.ledger.readDetails(event)
	if err != nil {
		return false, err
	}
	coverage := c.limits.Coverage[d.lane.Destination]
	since, trimmed := coverage.Since[d.lane]
	return coverage.Compacted != "" || trimmed && d.written.Before(since), nil
}

// checkUnknown tells a message that the source never had from one whose event the source has forgotten.
func (c *comparison) checkUnknown(r row) error {
	message := entryOf(r)
	d, err := c.ledger.readDetails(message.details)
	if err != nil {
		return err
	}
	omissions := c.limits.Omissions
	dated := !d.written.IsZero()
	// A replayed message may be anywhere in its log.
	leads := message.serial < c.firstKnown[message.group] || message.kind == replayedMessage
	gone := dated && !d.written.After(omissions.Gone)
	// Somebody else may have deleted the oldest rows.
	predatesHistory := dated && (c.ledger.oldest.IsZero() || d.written.Before(c.ledger.oldest)) && (leads || omissions.Partial)
	sentBeforeRange := leads && omissions.Partial && !d.written.After(omissions.Before)
	if d.sample.ID != "" && (gone || predatesHistory || sentBeforeRange) {
		c.verdict.Older++
		return nil
	}
	return c.count(&c.verdict.Extra, &c.verdict.Samples.Extra, message.details)
}

// checkOrder takes each stream's deliveries in the order of their messages.
func (c *comparison) checkOrder(r row) error {
	d := deliveryOf(r)
	if d.stream != c.last.stream || d.eventSerial >= c.last.eventSerial {
		c.last = d
		return nil
	}
	// If the event's first message may have been dropped, this one may be a repeat.
	if dropped, err := c.mayBeDropped(d.event); dropped || err != nil {
		return err
	}
	return c.count(&c.verdict.OutOfOrder, &c.verdict.Samples.OutOfOrder, d.event, d.message)
}
