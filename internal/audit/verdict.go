package audit

import (
	"context"
	"errors"
	"hash/maphash"
	"math"
	"time"

	"github.com/relay/relay"
)

const (
	mostSamples = 10
	// mostNamesakes bounds the events that may share one id and still be told apart.
	mostNamesakes = 10_000
)

// Limits say what neither side can be held to.
type Limits struct {
	// Omissions and Unordered are the source's; see relay.Range.
	relay.Omissions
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
	// Dropped are absent from a destination that may have dropped them, and Older are older than the source's history.
	Dropped int64 `json:"dropped_by_sink"`
	Older   int64 `json:"older_than_history"`
	Samples struct {
		Missing    []Sample `json:"missing"`
		Extra      []Sample `json:"extra"`
		Repeated   []Sample `json:"repeated"`
		OutOfOrder []Sample `json:"out_of_order"`
	} `json:"samples"`
}

// Sound reports that no guarantee was found broken. Delivery is at least once, so repeats are none.
func (v Verdict) Sound() bool { return v.Missing == 0 && v.Extra == 0 && v.OutOfOrder == 0 }

type judge struct {
	*Ledger
	Limits
	Verdict
	// arrivals has each event's first delivery, by aggregate and log, and strangers the messages of no known event.
	arrivals, strangers sorter
	// firstKnown has the serial number of each log's first message of a known event.
	firstKnown []uint64

	// The rest is for one id: its events, how many of them have arrived, and how many more are parked or replayed.
	id                        [2]uint64
	events                    []entry
	arrived, parked, replayed int
}

// Judge uses the ledger up.
func (l *Ledger) Judge(ctx context.Context, limits Limits) (Verdict, error) {
	j := &judge{Ledger: l, Limits: limits, firstKnown: make([]uint64, len(l.logs))}
	j.arrivals.runLength, j.strangers.runLength = l.entries.runLength, l.entries.runLength
	defer j.arrivals.close()
	defer j.strangers.close()
	j.Samples.Missing, j.Samples.Extra, j.Samples.Repeated, j.Samples.OutOfOrder = []Sample{}, []Sample{}, []Sample{}, []Sample{}
	for i := range j.firstKnown {
		j.firstKnown[i] = math.MaxUint64
	}
	pass := func(entries *sorter, visit func(entry) error) error {
		return entries.each(func(e entry) error { return errors.Join(context.Cause(ctx), visit(e)) })
	}
	err := l.memos.Flush()
	if err == nil {
		err = errors.Join(pass(&l.entries, j.match), j.settle())
	}
	if err == nil {
		err = pass(&j.strangers, j.judgeStranger)
	}
	if err == nil && !j.Unordered {
		err = pass(&j.arrivals, j.orderChecker())
	}
	return j.Verdict, err
}

func (j *judge) fault(count *int64, samples *[]Sample, entries ...entry) error {
	if *count++; len(*samples) == mostSamples {
		return nil
	}
	sample, err := j.sample(entries...)
	*samples = append(*samples, sample)
	return err
}

// match pairs the messages of one id with its events, in order, since a writer may use an id twice.
func (j *judge) match(e entry) error {
	if id := [2]uint64{e[0], e[1]}; id != j.id {
		if err := j.settle(); err != nil {
			return err
		}
		j.id = id
	}
	kind, serial, log := e[2], e[3], e[4]
	switch kind {
	case owed, undue:
		// The two readings of the source may overlap.
		if kind == undue && len(j.events) > 0 && j.events[0][4] == e[4] {
			return nil
		}
		if j.events = append(j.events, e); len(j.events) > mostNamesakes {
			return errors.New("more than 10,000 events have the same id, so their messages cannot be told apart")
		}
		return nil
	case parked:
		j.parked++
		return nil
	}
	if j.Messages++; len(j.events) == 0 {
		return j.strangers.add(e)
	}
	if kind == replayed {
		j.replayed, j.Replayed = j.replayed+1, j.Replayed+1
		return nil
	}
	if j.firstKnown[log] = min(j.firstKnown[log], serial); j.arrived == len(j.events) {
		return j.fault(&j.Repeated, &j.Samples.Repeated, j.events[0], e)
	}
	event := j.events[j.arrived]
	if j.arrived++; len(j.events) > 1 {
		return nil // Which of them this is can only be guessed, so its order is not judged.
	}
	return j.arrivals.add(entry{maphash.Comparable(j.seeds[0], [2]uint64{event[4], log}), serial, event[3], 0, event[5], e[5]})
}

// settle judges the events of one id that no live message was found for.
func (j *judge) settle() error {
	events, arrived, parked := j.events, j.arrived+j.replayed, j.parked
	j.events, j.arrived, j.parked, j.replayed = j.events[:0], 0, 0, 0
	for i, event := range events {
		if event[2] != owed {
			break
		}
		if j.Expected++; i < arrived {
			continue
		}
		if i < arrived+parked {
			j.Parked++
			continue
		}
		m, err := j.read(event)
		if err == nil && j.mayBeDropped(m.lane, m.written) {
			j.Dropped++
		} else if err := errors.Join(err, j.fault(&j.Missing, &j.Samples.Missing, event)); err != nil {
			return err
		}
	}
	return nil
}

// mayBeDropped relies on an event's being stored after it was written.
func (j *judge) mayBeDropped(lane relay.Lane, written time.Time) bool {
	coverage := j.Coverage[lane.Destination]
	since, trimmed := coverage.Since[lane]
	return coverage.Compacted != "" || trimmed && written.Before(since)
}

// judgeStranger tells a message that the source never had from one that it has forgotten.
func (j *judge) judgeStranger(e entry) error {
	m, err := j.read(e)
	if err != nil {
		return err
	}
	dated := !m.written.IsZero()
	leads := e[3] < j.firstKnown[e[4]] || e[2] == replayed
	forgotten := dated && !m.written.After(j.Gone)
	// Somebody else may have deleted the oldest rows.
	predates := dated && (j.oldest.IsZero() || m.written.Before(j.oldest))
	if m.ID != "" && (forgotten || predates && (leads || j.Partial) || leads && j.Partial && !m.written.After(j.Before)) {
		j.Older++
		return nil
	}
	return j.fault(&j.Extra, &j.Samples.Extra, e)
}

// orderChecker takes the arrivals: a group, a message's serial number, its event's, and their memos.
func (j *judge) orderChecker() func(entry) error {
	var group, newest uint64
	return func(e entry) error {
		if e[0] != group {
			group, newest = e[0], 0
		}
		if e[2] < newest {
			// If its first delivery may have been dropped, this one may be a repeat.
			if m, err := j.read(entry{5: e[4]}); err != nil || j.mayBeDropped(m.lane, m.written) {
				return err
			}
			return j.fault(&j.OutOfOrder, &j.Samples.OutOfOrder, entry{5: e[4]}, e)
		}
		newest = e[2]
		return nil
	}
}
