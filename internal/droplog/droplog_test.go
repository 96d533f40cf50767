package droplog_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/sourcetest"
)

var epoch = time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC)

func letter(n int) droplog.Record {
	return droplog.Record{Kind: droplog.DeadLettered, ID: strconv.Itoa(n), At: epoch.Add(time.Duration(n) * time.Second)}
}

func readAll(t testing.TB, store relay.Store) (records []droplog.Record, loss droplog.Loss) {
	t.Helper()
	loss = testkit.Must(droplog.Read(t.Context(), store, func(record droplog.Record) error {
		records = append(records, record)
		return nil
	}))(t)
	return records, loss
}

func newStore() relay.Store { return new(sourcetest.MemoryStores).Store("log") }

func TestALogKeepsItsNewestRecordsAndSaysWhatItDropped(t *testing.T) {
	const written = droplog.Kept + 30_000
	// With the second size, the queue itself has to drop records.
	for _, perFlush := range []int{7000, written} {
		store := newStore()
		queue := &droplog.Queue{Writer: droplog.NewWriter(store)}
		for n := 1; n <= written; n++ {
			if queue.Add(letter(n)); n%perFlush == 0 || n == written {
				testkit.Check(t, queue.Flush(t.Context()))
			}
		}
		records, loss := readAll(t, store)
		dropped := written - len(records)
		if len(records) < droplog.Kept || len(records) >= droplog.Kept+1000 || records[0] != letter(dropped+1) {
			t.Fatalf("%d records are kept, from %v on", len(records), records[0])
		}
		if !loss.Until.Equal(letter(dropped).At) {
			t.Fatalf("the loss is until %s, want %s", loss.Until, letter(dropped).At)
		}
	}
}

func TestSingleRecordsShareChunks(t *testing.T) {
	store := newStore()
	for n := range 250 {
		queue := &droplog.Queue{Writer: droplog.NewWriter(store)}
		queue.Add(letter(n))
		testkit.Check(t, queue.Flush(t.Context()))
	}
	records, loss := readAll(t, store)
	if chunks := testkit.Must(store.ListParked(t.Context(), 0))(t); len(chunks) != 3 || len(records) != 250 || loss != (droplog.Loss{}) {
		t.Fatalf("%d records in %d chunks, with the loss %v", len(records), len(chunks), loss)
	}
}

func TestConcurrentWritersLoseNoRecord(t *testing.T) {
	var stores sourcetest.MemoryStores
	var writers sync.WaitGroup
	for writer := range 4 {
		writers.Go(func() {
			queue := &droplog.Queue{Writer: droplog.NewWriter(stores.Store("log"))}
			for n := range 50 {
				queue.Add(letter(50*writer + n))
				if err := queue.Flush(t.Context()); err != nil {
					t.Error(err)
				}
			}
		})
	}
	writers.Wait()
	records, _ := readAll(t, stores.Store("log"))
	for n := range 200 {
		if !slices.Contains(records, letter(n)) {
			t.Fatalf("record %d is lost", n)
		}
	}
}

type failingStore struct {
	relay.Store
	err error
}

func (s *failingStore) Renew(ctx context.Context, lease relay.Lease, write relay.StoreWrite) (relay.Notes, error) {
	if s.err != nil {
		return nil, s.err
	}
	return s.Store.Renew(ctx, lease, write)
}

func TestAQueueKeepsWhatItCouldNotStore(t *testing.T) {
	store := &failingStore{newStore(), errors.New("down")}
	queue := &droplog.Queue{Writer: droplog.NewWriter(store)}
	queue.Add(letter(1))
	if queue.Flush(t.Context()) == nil || queue.Empty() {
		t.Fatal("a failed flush passed for a good one")
	}
	store.err = nil
	queue.Add(letter(2))
	testkit.Check(t, queue.Flush(t.Context()))
	if records, _ := readAll(t, store); !slices.Equal(records, []droplog.Record{letter(1), letter(2)}) {
		t.Fatal(records)
	}
}

func TestOnlyWhatASkipRemovedIsConfirmed(t *testing.T) {
	store := newStore()
	var records []droplog.Record
	for ordinal := range uint64(3) {
		records = append(records, droplog.Record{ID: fmt.Sprint(ordinal + 1), At: epoch, Ordinal: ordinal + 1})
	}
	skip := testkit.Must(droplog.NewWriter(store).BeginSkip(t.Context(), records, true))(t)
	testkit.Check(t, skip.Confirm(t.Context(), []uint64{3}, []uint64{2}))
	got, loss := readAll(t, store)
	want := []droplog.Record{{ID: "2", At: epoch, Ordinal: 2, Unconfirmed: true}, {ID: "3", At: epoch, Ordinal: 3}}
	if !slices.Equal(got, want) || !loss.Until.Equal(epoch) {
		t.Fatalf("got %v and the loss %v", got, loss)
	}
}

func TestCoverageBeginsAgainAfterALeaderThatKeepsNoRecords(t *testing.T) {
	first := droplog.Term{Lease: relay.Lease{Epoch: 1}, Target: true}.Coverage(epoch)
	next := func(before droplog.Coverage, epochNumber int64, target bool) droplog.Coverage {
		notes := relay.Notes{droplog.CoverageNote: before.Encode()}
		return droplog.Term{Lease: relay.Lease{Epoch: epochNumber}, Notes: notes, Position: "{}", Target: target}.Coverage(epoch)
	}
	for name, test := range map[string]struct {
		coverage droplog.Coverage
		complete bool
	}{
		"a new route":            {first, true},
		"the next term":          {next(first, 2, true), true},
		"a term in between":      {next(first, 3, true), false},
		"a target that has gone": {next(first, 3, false), false},
		"never a target":         {next(droplog.Coverage{Epoch: 1}, 3, false), true},
		"an upgrade":             {droplog.Term{Position: "{}"}.Coverage(epoch), false},
	} {
		if test.coverage.Since.IsZero() != test.complete {
			t.Errorf("%s: got %+v", name, test.coverage)
		}
	}
}

// FuzzChunk also checks that a damaged chunk is reported, and does not stop a writer.
func FuzzChunk(f *testing.F) {
	store := newStore()
	queue := &droplog.Queue{Writer: droplog.NewWriter(store)}
	queue.Add(letter(1))
	testkit.Check(f, queue.Flush(f.Context()))
	whole := testkit.Must(store.ReadParked(f.Context(), []uint64{1}))(f)[0]
	f.Add(whole.Summary, whole.Body)
	f.Add(whole.Summary, whole.Body[:len(whole.Body)-3])
	f.Add([]byte(`{"version":2}`), []byte("x"))
	f.Fuzz(func(t *testing.T, summary, body []byte) {
		store := newStore()
		lease, _, err := store.Acquire(t.Context(), "records", time.Second)
		testkit.Check(t, err)
		testkit.Must(store.Renew(t.Context(), lease, relay.StoreWrite{
			Park: []relay.ParkedEvent{{Ordinal: 1, Summary: summary, Body: body}}, Checkpoint: &relay.Checkpoint{Position: "{}", LastParked: 1},
		}))(t)
		_, before := readAll(t, store)
		queue := &droplog.Queue{Writer: droplog.NewWriter(store)}
		queue.Add(letter(2))
		testkit.Check(t, queue.Flush(t.Context()))
		records, after := readAll(t, store)
		if records[len(records)-1] != letter(2) || before.Damage != nil && after == (droplog.Loss{}) {
			t.Fatalf("got %v, with the loss %v before and %v after", records, before, after)
		}
	})
}
