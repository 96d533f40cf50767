// Package history judges what a sink received against what was committed.
package history

import (
	"errors"
	"fmt"
	"strings"
)

// Event is one that was committed. Version rises within its aggregate.
type Event struct {
	ID        string
	Aggregate string
	Version   int64
}

// Delivery is one message at the sink.
type Delivery struct {
	ID        string
	Aggregate string
	Sequence  string
}

// Report counts each kind of fault. Repeats are allowed unless a test says otherwise.
type Report struct {
	Committed, Delivered int
	// Lost events were committed and never delivered.
	Lost int
	// Phantom deliveries match no committed event.
	Phantom int
	// OutOfOrder events were first delivered after a later one of their aggregate.
	OutOfOrder int
	// BadSequence deliveries carry a sequence that does not rise with the version, or that changed on a repeat.
	BadSequence int
	Repeated    int

	examples []string
}

// Check takes deliveries in the order in which each aggregate's consumer saw them.
func Check(committed []Event, delivered []Delivery) Report {
	report := Report{Committed: len(committed), Delivered: len(delivered)}
	events := make(map[string]Event, len(committed))
	for _, event := range committed {
		events[event.ID] = event
	}
	type newest struct {
		version  int64
		sequence string
	}
	aggregates := map[string]newest{}
	sequences := make(map[string]string, len(committed))
	for _, delivery := range delivered {
		event, known := events[delivery.ID]
		firstSequence, repeated := sequences[delivery.ID]
		previous, begun := aggregates[event.Aggregate]
		switch {
		case !known || event.Aggregate != delivery.Aggregate:
			report.note(&report.Phantom, "phantom", delivery.ID)
			continue
		case repeated:
			if report.Repeated++; delivery.Sequence != firstSequence {
				report.note(&report.BadSequence, "changed sequence", delivery.ID)
			}
			continue
		case begun && event.Version < previous.version:
			report.note(&report.OutOfOrder, "out of order", delivery.ID)
		default:
			if delivery.Sequence <= previous.sequence {
				report.note(&report.BadSequence, "sequence did not rise", delivery.ID)
			}
			aggregates[event.Aggregate] = newest{event.Version, delivery.Sequence}
		}
		sequences[delivery.ID] = delivery.Sequence
	}
	for _, event := range committed {
		if _, arrived := sequences[event.ID]; !arrived {
			report.note(&report.Lost, "lost", event.ID)
		}
	}
	return report
}

func (r *Report) note(count *int, fault, id string) {
	if *count++; *count <= 3 {
		r.examples = append(r.examples, fault+": "+id)
	}
}

func (r Report) String() string {
	return fmt.Sprintf("%d committed, %d delivered: %d lost, %d phantom, %d out of order, %d with a bad sequence, %d repeated",
		r.Committed, r.Delivered, r.Lost, r.Phantom, r.OutOfOrder, r.BadSequence, r.Repeated)
}

// Err is nil if the guarantees held. An empty history proves nothing, so it fails.
func (r Report) Err() error {
	if r.Committed == 0 {
		return errors.New("nothing was committed")
	}
	if len(r.examples) > 0 {
		return fmt.Errorf("%s (%s)", r, strings.Join(r.examples, "; "))
	}
	return nil
}
