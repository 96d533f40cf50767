package droplog

import (
	"context"
	"slices"
	"sync"
	"time"
)

// Queue holds a route's records until its next checkpoint. Any goroutine may call Add and Empty, and one may call Flush.
type Queue struct {
	Writer *Writer

	mutex   sync.Mutex
	records []Record
	// lost is the time of the newest record that was dropped from the queue.
	lost time.Time
}

// Add never waits. If the store falls behind, Add drops records that the log would drop anyway.
func (q *Queue) Add(record Record) {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	q.records = append(q.records, record)
	if surplus := len(q.records) - q.Writer.kept; surplus > q.Writer.kept/10 {
		for _, dropped := range q.records[:surplus] {
			q.lost = later(q.lost, dropped.At)
		}
		q.records = slices.Delete(q.records, 0, surplus)
	}
}

// Empty reports whether Flush has nothing to do.
func (q *Queue) Empty() bool {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	return len(q.records) == 0
}

// Flush stores all that was added before the call. After an error it keeps the records, so some may be stored twice.
func (q *Queue) Flush(ctx context.Context) error {
	q.mutex.Lock()
	records, lost := q.records, q.lost
	q.records, q.lost = nil, time.Time{}
	q.mutex.Unlock()
	_, err := q.Writer.appendAfter(ctx, lost, records)
	if err != nil {
		q.mutex.Lock()
		defer q.mutex.Unlock()
		q.records, q.lost = append(records, q.records...), later(lost, q.lost)
	}
	return err
}
