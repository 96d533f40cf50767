package main

import (
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit/history"
)

// judge stops the writers, drains, and holds each topic against what its source committed.
func (w *world) judge() error {
	w.stopWriting()
	if err := errors.Join(w.survivor.stopCleanly(), w.misconduct()); err != nil {
		return err
	}
	if err := w.survivor.do("run", "--drain", "--timeout", "1m"); err != nil {
		return err
	}
	committed, err := w.committed()
	if err != nil {
		return err
	}
	var broken []error
	for _, r := range routes {
		delivered, err := w.delivered(r)
		if err != nil {
			return err
		}
		report := history.Check(committed[r.pipeline], delivered)
		w.journal.say("%-21s %s", r, report)
		if err := r.verdict(report); err != nil {
			broken = append(broken, fmt.Errorf("%s: %w", r, err))
		}
	}
	return errors.Join(broken...)
}

func (r route) verdict(report history.Report) error {
	if r.exactlyOnce && report.Repeated > 0 {
		return errors.Join(fmt.Errorf("%d events were repeated", report.Repeated), report.Err())
	}
	return report.Err()
}

// committed has each pipeline's events.
func (w *world) committed() (map[string][]history.Event, error) {
	bookings, err := w.app.Bookings()
	return map[string][]history.Event{poll: bookings, wal: bookings, dynamo: w.stream.Committed()}, err
}

func (w *world) delivered(r route) (delivered []history.Delivery, err error) {
	err = w.kafka.Brokers[0].Scan(r.topic(), func(record *kgo.Record) {
		delivered = append(delivered, testbed.KafkaMessage(record).Delivery())
	})
	return delivered, err
}
