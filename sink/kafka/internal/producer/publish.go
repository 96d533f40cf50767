package producer

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay"
)

// laneProgress is kept between calls. A lane has one call at a time.
type laneProgress struct {
	// unsettled is a send that outlived its call, and counted is how many of
	// its records have been reported as accepted.
	unsettled *send
	counted   int
	// sendLimit falls when the broker refuses a batch without saying which record is at fault.
	sendLimit int
	// warm is set once a record has been stored. Until the client knows a topic
	// it sets records aside, and queues them later, when the gate is open.
	warm bool
}

// send is a run of records handed to the client. Those that succeed are a prefix of it.
type send struct {
	records []kgo.Record
	stored  atomic.Int64
	failed  atomic.Int64
	err     error // the first failure; set before failed rises
	done    chan struct{}
}

// settle is the records' promise. The client calls promises one at a time.
func (s *send) settle(_ *kgo.Record, err error) {
	if err == nil && s.err == nil {
		s.stored.Add(1)
	} else {
		if s.err == nil {
			s.err = err
		}
		s.failed.Add(1)
	}
	if int(s.stored.Load()+s.failed.Load()) == len(s.records) {
		close(s.done)
	}
}

var (
	errNoAnswer = errors.New("not acknowledged in time; a broker is down or slow, or the partition has too few replicas in sync")
	errNotSent  = errors.New("an earlier event of its partition failed")
)

// Publish implements relay.Writer.
func (w *writer) Publish(ctx context.Context, lane relay.Lane, events []*relay.Event) []relay.Result {
	stored, err := w.publish(ctx, lane, events)
	if errors.Is(err, errNoAnswer) {
		err = explain(w.logins.cause(err))
	}
	if stored > 0 {
		w.replicas.wrote(lane)
	}
	results := make([]relay.Result, len(events))
	for i := range results {
		switch {
		case i < stored:
			results[i].Outcome = relay.Accepted
		case i == stored:
			results[i] = relay.ResultOf(fmt.Errorf("topic %s partition %d: %w", lane.Destination, lane.Partition, err))
		default:
			results[i].Err = errNotSent
		}
	}
	return results
}

// publish returns how many events were stored, and why the next was not.
func (w *writer) publish(ctx context.Context, lane relay.Lane, events []*relay.Event) (int, error) {
	if err := w.awaitReplicas(ctx, lane); err != nil {
		return 0, err
	}
	progress := w.progress(lane)
	stored := 0
	if progress.unsettled != nil {
		// Whatever that send failed to store is now safe to produce again.
		var err error
		if stored, err = progress.await(ctx, len(events)); progress.unsettled != nil {
			return stored, err
		}
	}
	space, _ := spareSpace.Get().(*recordSpace)
	records, encodeErr := space.build(ctx, lane, events[stored:], w.encoder)
	batchLimit := int(w.batchLimit(lane.Destination))
	for len(records) > 0 {
		count, size := progress.fit(records, batchLimit-batchFraming)
		if err := w.queue(ctx, progress, records[:count]); err != nil {
			return stored, err
		}
		done, err := progress.await(ctx, count)
		stored, records = stored+done, records[done:]
		switch {
		case err == nil:
		case !blamesARecord(err):
			return stored, w.explainProduce(err)
		case count == 1 && errors.Is(err, kerr.MessageTooLarge) && w.limitHasRisen(ctx, lane.Destination, batchLimit):
			return stored, relay.Broken.Wrap(errors.New("its max.message.bytes has been raised, which takes a new producer"))
		case count == 1:
			if !errors.Is(err, kerr.MessageTooLarge) {
				progress.sendLimit = math.MaxInt // The search is over, and size was not the trouble.
			}
			if err := w.explainRefusal(ctx, events[stored], &records[0], batchLimit, err); err != nil {
				return stored, err
			}
			stored, records = stored+1, records[1:]
		default:
			progress.sendLimit = size / 2
		}
	}
	space.recycle()
	return stored, encodeErr
}

// explainProduce keeps the fault of one templated topic from halting the route.
func (w *writer) explainProduce(err error) error {
	switch _, fixed := w.sink.Topic.Literal(); {
	case !fixed && errors.Is(err, kerr.TopicAuthorizationFailed):
		return relay.Rejected.Wrap(explain(err))
	case !fixed && errors.Is(err, kerr.UnknownTopicOrPartition):
		return relay.Broken.Wrap(err) // The next writer finds it missing.
	case errors.Is(err, kerr.PolicyViolation):
		return relay.Throttled.Wrap(err) // Azure Event Hubs answers so when a namespace is far over its quota.
	}
	return explain(err)
}

func (w *writer) progress(lane relay.Lane) *laneProgress {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.laneProgress[lane] == nil {
		w.laneProgress[lane] = &laneProgress{sendLimit: math.MaxInt}
	}
	return w.laneProgress[lane]
}

// fit says how many records may be sent together. One that might be too large
// goes alone, because the client would fail it and still send those behind it.
func (p *laneProgress) fit(records []kgo.Record, largest int) (count, total int) {
	for i := range records {
		size := recordSize(&records[i])
		if i > 0 && (!p.warm || size > largest || total+size > p.sendLimit) {
			return i, total
		}
		if total += size; size > largest {
			return 1, total
		}
	}
	return len(records), total
}

// queue hands records to the client; see gate.
func (w *writer) queue(ctx context.Context, progress *laneProgress, records []kgo.Record) error {
	s := &send{records: records, done: make(chan struct{})}
	promise, now := s.settle, time.Now()
	intact := w.gate.hold(func() bool {
		for i := range records {
			records[i].Timestamp, records[i].Context = now, ctx
			w.client.Produce(ctx, &records[i], promise)
		}
		if len(records) == 1 {
			return true
		}
		// A record with no topic fails at once, and promises run in order, so
		// by its turn every failure up to now has been reported.
		reported := make(chan struct{})
		w.client.Produce(ctx, &kgo.Record{}, func(*kgo.Record, error) { close(reported) })
		<-reported
		failed := int(s.failed.Load())
		return failed == 0 || failed == len(records)
	})
	if !intact {
		return relay.Broken.Wrap(fmt.Errorf("the producer failed part of a call: %w", s.err))
	}
	progress.unsettled, progress.counted = s, 0
	return nil
}

// await returns how many more records of the unsettled send have been stored.
// A retry may be shorter than the send, so it takes no more than the most.
func (p *laneProgress) await(ctx context.Context, most int) (int, error) {
	s, err, finished := p.unsettled, errNoAnswer, false
	select {
	case <-s.done:
		finished = true
		if s.err == nil || !errors.Is(s.err, context.DeadlineExceeded) {
			err = s.err
		}
	case <-ctx.Done():
	}
	stored := int(s.stored.Load())
	count := min(stored-p.counted, most)
	p.counted, p.warm = p.counted+count, p.warm || count > 0
	switch {
	case p.counted == len(s.records):
		p.unsettled, err = nil, nil
	case p.counted < stored:
		err = nil
	case finished:
		p.unsettled = nil
	}
	return count, err
}
