package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

func (r *rig) newTopic() (string, error) {
	topic := r.newTopicName()
	return topic, r.createTopic(topic)
}

func (r *rig) newTopicName() string {
	r.topics++
	return "bench-" + strconv.Itoa(r.topics)
}

func (r *rig) createTopic(topic string) error {
	return r.kafka.CreateTopic(topic, 6, "message.timestamp.type=LogAppendTime", "file.delete.delay.ms=0")
}

func (r *rig) deleteTopic(topic string) error {
	return r.kafka.Admin(func(ctx context.Context, admin *kadm.Client) error {
		_, err := admin.DeleteTopic(ctx, topic)
		return err
	})
}

func (r *rig) awaitRecords(running program, topic string, least int) error {
	if err := r.kafka.AwaitRecords(topic, least); err != nil {
		return fmt.Errorf("%w\n%s", err, running.Log())
	}
	return nil
}

// everyonesHeaders shows that the contenders do equal work.
var everyonesHeaders = []string{"id", "aggregate_type", "event_type", "time", "sequence"}

func hasHeaders(record *kgo.Record) bool {
	return slices.EqualFunc(record.Headers, everyonesHeaders, func(header kgo.RecordHeader, name string) bool { return header.Key == name && len(header.Value) > 0 })
}

// audit checks that each aggregate's versions count up from 0 with none missing
// or repeated, and returns the time from the first append to the last.
func (r *rig) audit(topic string, events int) (time.Duration, error) {
	next := map[string]int{}
	var first, last time.Time
	total, wrong := 0, 0
	err := r.kafka.Scan(topic, func(record *kgo.Record) {
		if total++; !bytes.HasPrefix(record.Value, fmt.Appendf(nil, `{"v": %d,`, next[string(record.Key)])) || !hasHeaders(record) {
			wrong++
		}
		next[string(record.Key)]++
		if first.IsZero() || record.Timestamp.Before(first) {
			first = record.Timestamp
		}
		if record.Timestamp.After(last) {
			last = record.Timestamp
		}
	})
	if err == nil && (total != events || wrong > 0) {
		err = fmt.Errorf("the topic has %d of %d events, %d of them out of place or with other headers", total, events, wrong)
	}
	return last.Sub(first), err
}

// delays are in milliseconds, in ascending order.
type delays []float64

func (d delays) percentile(percent int) float64 { return d[len(d)*percent/100] }

// delays run from the insert to the broker's append, for what a live writer wrote in a period.
func (r *rig) delays(topic string, from, to time.Time) (delays, error) {
	var found delays
	err := r.kafka.Scan(topic, func(record *kgo.Record) {
		if written, live := writtenAt(record.Value); live && written.After(from) && written.Before(to) {
			// The broker's time is rounded down to the millisecond.
			found = append(found, float64(record.Timestamp.Sub(written).Microseconds())/1000+0.5)
		}
	})
	if len(found) == 0 {
		return nil, cmp.Or(err, fmt.Errorf("topic %s has no events of the period", topic))
	}
	slices.Sort(found)
	return found, err
}
