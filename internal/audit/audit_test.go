package audit

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit/history"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newSmallLedger(t *testing.T) *Ledger {
	ledger, err := NewLedger()
	check(t, err)
	t.Cleanup(ledger.Close)
	ledger.entries.runLength = 7
	return ledger
}

// The tests' own checker works in memory, and shares no code with the ledger.
func TestAgreesWithTheHistoryChecker(t *testing.T) {
	for seed := range uint64(200) {
		random, ledger := rand.New(rand.NewPCG(seed, 0)), newSmallLedger(t)
		var committed []history.Event
		var delivered []history.Delivery
		for n := range 1 + random.IntN(60) {
			event := history.Event{ID: strconv.Itoa(n), Aggregate: strconv.Itoa(random.IntN(4)), Version: int64(n)}
			committed, delivered = append(committed, event), append(delivered, history.Delivery{ID: event.ID, Aggregate: event.Aggregate})
			check(t, ledger.AddExpected(&relay.Event{ID: event.ID, AggregateID: event.Aggregate, Time: time.Unix(int64(n), 0)}, relay.Lane{}))
		}
		for range random.IntN(6) {
			switch i, j := random.IntN(len(delivered)), random.IntN(len(delivered)); random.IntN(4) {
			case 0:
				delivered[i], delivered[j] = delivered[j], delivered[i]
			case 1:
				delivered = slices.Insert(delivered, i, delivered[j])
			case 2:
				delivered = slices.Insert(delivered, i, history.Delivery{ID: "invented"})
			default:
				delivered[i].ID = ""
			}
		}
		for i, delivery := range delivered {
			check(t, ledger.AddMessage(relay.Receipt{ID: delivery.ID, Log: delivery.Aggregate, Offset: strconv.Itoa(i)}))
		}
		got, err := ledger.Compare(t.Context(), Limits{})
		check(t, err)
		want := history.Check(committed, delivered)
		if [4]int64{got.Missing, got.Extra, got.Repeated, got.OutOfOrder} != [4]int64{int64(want.Lost), int64(want.Phantom), int64(want.Repeated), int64(want.OutOfOrder)} {
			t.Fatalf("seed %d: got %+v, want %v", seed, got, want)
		}
	}
}

func TestAnIDThatAWriterUsedTwiceIsOwedTwice(t *testing.T) {
	for messages, want := range [][2]int64{{2, 0}, {1, 0}, {0, 0}, {0, 1}} {
		ledger := newSmallLedger(t)
		for _, aggregate := range []string{"a", "b"} {
			check(t, ledger.AddExpected(&relay.Event{ID: "1", AggregateID: aggregate}, relay.Lane{}))
		}
		check(t, ledger.AddOptional(&relay.Event{ID: "1", AggregateID: "a"}))
		for range messages {
			check(t, ledger.AddMessage(relay.Receipt{ID: "1"}))
		}
		if got, err := ledger.Compare(t.Context(), Limits{}); err != nil || [2]int64{got.Missing, got.Repeated} != want {
			t.Errorf("with %d messages: %+v, %v", messages, got, err)
		}
	}
}

func TestACompactedLogCannotShowALoss(t *testing.T) {
	ledger := newSmallLedger(t)
	for n := range 30 {
		check(t, ledger.AddExpected(&relay.Event{ID: strconv.Itoa(n)}, relay.Lane{Destination: []string{"thinned", "whole"}[n%2]}))
	}
	got, err := ledger.Compare(t.Context(), Limits{Coverage: map[string]relay.Coverage{"thinned": {Compacted: "compacted"}}})
	if err != nil || got.Missing != 15 || got.Dropped != 15 || len(got.Samples.Missing) != maxSamples {
		t.Errorf("%+v, %v", got, err)
	}
}

func TestRepeatsOfWhatALogHasTrimmedAreNotOutOfOrder(t *testing.T) {
	ledger, lane := newSmallLedger(t), relay.Lane{Destination: "t"}
	for n := range int64(4) {
		check(t, ledger.AddExpected(&relay.Event{ID: strconv.FormatInt(n, 10), Time: time.Unix(n, 0)}, lane))
	}
	for _, id := range []string{"3", "0", "1", "2"} {
		check(t, ledger.AddMessage(relay.Receipt{ID: id}))
	}
	got, err := ledger.Compare(t.Context(), Limits{Coverage: map[string]relay.Coverage{"t": {Since: map[relay.Lane]time.Time{lane: time.Unix(2, 0)}}}})
	if err != nil || got.OutOfOrder != 1 {
		t.Errorf("%+v, %v", got, err)
	}
}

func TestOnlyAMessageFromBeforeTheHistoryIsExcused(t *testing.T) {
	ledger := newSmallLedger(t)
	check(t, ledger.AddExpected(&relay.Event{ID: "known", Time: time.Unix(10, 0)}, relay.Lane{}))
	for _, receipt := range []relay.Receipt{
		{ID: "committed early", Written: time.Unix(15, 0)}, {ID: "known"}, {ID: "behind a known one", Written: time.Unix(15, 0)},
		{ID: "too new", Written: time.Unix(30, 0), Log: "otherwise empty"},
	} {
		check(t, ledger.AddMessage(receipt))
	}
	got, err := ledger.Compare(t.Context(), Limits{Omissions: relay.Omissions{Partial: true, Before: time.Unix(20, 0)}})
	if err != nil || got.Older != 1 || got.Extra != 2 {
		t.Errorf("%+v, %v", got, err)
	}
}
