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
	"github.com/relay/relay/sink/internal/late"
)

// laneProgress is kept between calls. A lane has one call at a time.
type laneProgress struct {
	// unsettled is a send that outlived its call. Nothing else is produced to the partition until it ends.
	unsettled *unsettledSend
	// storedLate has the events that such sends stored.
	storedLate late.Stored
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

// unsettledSend is a send with the keys of its events, of which the first were reported as accepted by its own call.
type unsettledSend struct {
	*send
	keys     []late.Key
	reported int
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
	if err := progress.awaitUnsettled(ctx); err != nil {
		return 0, err
	}
	return progress.storedLate.Publish(events, func(unsent []*relay.Event) (int, error) { return w.produce(ctx, lane, progress, unsent) })
}

// produce is publish for events that the partition does not have.
func (w *writer) produce(ctx context.Context, lane relay.Lane, progress *laneProgress, events []*relay.Event) (int, error) {
	stored := 0
	space, _ := spareSpace.Get().(*recordSpace)
	records, encodeErr := space.build(ctx, lane, events, w.encoder)
	batchLimit := int(w.batchLimit(lane.Destination))
	for len(records) > 0 {
		count, size := progress.fit(records, batchLimit-batchFraming)
		queued, err := w.queue(ctx, records[:count])
		if err != nil {
			return stored, err
		}
		done, err := progress.await(ctx, queued, events[stored:stored+count])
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
func (w *writer) queue(ctx context.Context, records []kgo.Record) (*send, error) {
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
		return nil, relay.Broken.Wrap(fmt.Errorf("the producer failed part of a call: %w", s.err))
	}
	return s, nil
}

// await returns how many of a send's events were stored, and why the next was not.
func (p *laneProgress) await(ctx context.Context, s *send, events []*relay.Event) (int, error) {
	ended := s.wait(ctx)
	stored := int(s.stored.Load())
	p.warm = p.warm || stored > 0
	switch {
	case stored == len(events):
		return stored, nil
	case !ended:
		p.unsettled = &unsettledSend{send: s, keys: late.Keys(events), reported: stored}
		return stored, errNoAnswer
	case errors.Is(s.err, context.DeadlineExceeded):
		return stored, errNoAnswer
	}
	return stored, s.err
}

// awaitUnsettled waits for a send that outlived its call. Whatever that send failed to store is then safe to produce again.
func (p *laneProgress) awaitUnsettled(ctx context.Context) error {
	s := p.unsettled
	if s == nil {
		return nil
	}
	if !s.wait(ctx) {
		return errNoAnswer
	}
	stored := int(s.stored.Load())
	p.warm = p.warm || stored > 0
	p.storedLate.Add(s.keys[s.reported:stored])
	p.unsettled = nil
	return nil
}

// wait reports whether the client has settled every record before the context ends.
func (s *send) wait(ctx context.Context) bool {
	select {
	case <-s.done:
		return true
	case <-ctx.Done():
		return false
	}
}
