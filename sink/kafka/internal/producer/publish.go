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
	// warm is set once a record has been stored. Until then the lane sends one record at a time: a client
	// that has not loaded the topic sets records aside, and queues them later without the gate's protection.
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
		stored, err = progress.await(ctx, len(events))
		if progress.unsettled != nil {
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
		stored += done
		records = records[done:]
		switch {
		case err == nil:
		case !blamesARecord(err):
			return stored, w.explainProduce(err)
		case count == 1 && errors.Is(err, kerr.MessageTooLarge) && w.limitHasRisen(ctx, lane.Destination, batchLimit):
			return stored, relay.Broken.Wrap(errors.New("its max.message.bytes has been raised, which takes a new producer"))
		case count == 1:
			if !errors.Is(err, kerr.MessageTooLarge) {
				progress.sendLimit = math.MaxInt // The refused record has been found, and its size was not the cause.
			}
			if err := w.explainRefusal(ctx, events[stored], &records[0], batchLimit, err); err != nil {
				return stored, err
			}
			stored++
			records = records[1:]
		default:
			progress.sendLimit = size / 2
		}
	}
	space.recycle()
	return stored, encodeErr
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
		total += size
		if size > largest {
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
			records[i].Timestamp = now
			records[i].Context = ctx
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
	progress.unsettled = s
	progress.counted = 0
	return nil
}

// await returns how many more records of the unsettled send have been stored.
// A retry may be shorter than the send, so the count is at most limit.
func (p *laneProgress) await(ctx context.Context, limit int) (int, error) {
	s := p.unsettled
	err, finished := errNoAnswer, false
	select {
	case <-s.done:
		finished = true
		if s.err == nil || !errors.Is(s.err, context.DeadlineExceeded) {
			err = s.err
		}
	case <-ctx.Done():
	}
	stored := int(s.stored.Load())
	count := min(stored-p.counted, limit)
	p.counted += count
	p.warm = p.warm || count > 0
	switch {
	case p.counted == len(s.records):
		p.unsettled = nil
		err = nil
	case p.counted < stored:
		err = nil
	case finished:
		p.unsettled = nil
	}
	return count, err
}
