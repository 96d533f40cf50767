package postgres_test

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

// deliver reads events, and has the slot confirm them.
func (w *wal) deliver(want string) {
	w.t.Helper()
	w.expect(want)
	w.confirm()
	testkit.Eventually(w.t, "the slot is confirmed", func() bool {
		return w.slotNumber(fmt.Sprintf("confirmed_flush_lsn - ('%s'::jsonb->>'lsn')::pg_lsn", w.at)) >= 0
	})
}

func (w *wal) plan(request relay.RangeRequest) relay.Range {
	w.t.Helper()
	past := w.source.Features().History
	request.Route, request.Live = w.route, w.at
	return testkit.Must(past.Plan(w.t.Context(), request))(w.t)
}

func (w *wal) expectExcerpt(excerpt relay.Range, holder, want string) {
	w.t.Helper()
	past := w.source.Features().History
	reader := testkit.Must(past.Read(w.t.Context(), relay.ReadOptions{
		Route: holder, From: excerpt.Position, BatchBytes: w.batchBytes, Lease: 10 * time.Second,
		Log: slog.New(slog.DiscardHandler), Report: func(relay.Metric, float64) {}, Fail: func(error) {},
	}))(w.t)
	defer reader.Close()
	var events []*relay.Event
	for batch, err := reader.Next(w.t.Context()); !errors.Is(err, io.EOF); batch, err = reader.Next(w.t.Context()) {
		testkit.Check(w.t, err)
		events = append(events, batch.Events...)
	}
	if got := names(events); got != want {
		w.t.Fatalf("the excerpt has [%s], want [%s]", got, want)
	}
}

func TestResetToEarliestSendsEachEventOnceAndInOrder(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		// This transaction has a lower id than a confirmed one, and commits after it.
		slow := w.Session()
		slow.Exec("BEGIN; SELECT pg_current_xact_id()")
		w.Exec(insert("v1"))
		w.deliver("v1")
		slow.Exec(insert("v2") + "COMMIT")
		w.Exec(insert("v3"))
		w.expect("v2 v3")
		w.Exec(insert("v4"))
		w.Exec(insert("v5") + "DELETE FROM outbox WHERE event_type IN ('v3', 'v4')")

		repeats := w.plan(relay.RangeRequest{From: relay.Bound{Named: relay.Earliest}, To: relay.Bound{Named: relay.AtCheckpoint}, Reset: true})
		w.expectExcerpt(repeats, "", "v1 v2 v3")
		w.restart(relay.Earliest)
		events := w.expect("v1 v2 v3 v4 v5")
		for i, event := range events[1:] {
			if event.Sequence <= events[i].Sequence {
				w.t.Errorf("the sequence of %s falls", event.Type)
			}
		}
	})
}

func TestResetToEarliestKeepsUnpublishedRowsInOrder(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		w.Exec(insert("v1"))
		w.Exec("ALTER PUBLICATION " + w.slot() + " DROP TABLE outbox")
		w.Exec(insert("v2"))
		w.Exec("ALTER PUBLICATION " + w.slot() + " ADD TABLE outbox")
		w.Exec(insert("v3"))
		w.Exec(insert("v4") + "DELETE FROM outbox WHERE event_type = 'v3'")
		w.restart(relay.Earliest)
		w.expect("v1 v2 v3 v4")
	})
}

func TestReplayFromTheCheckpointOutlastsTheRoutesProgress(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{Capture: "messages"}, relay.Earliest)
		w.deliver("")
		excerpt := w.plan(relay.RangeRequest{From: relay.Bound{Named: relay.AtCheckpoint}, To: relay.Bound{Named: relay.Latest}})
		w.deliver("")
		w.expectExcerpt(excerpt, w.route+"@replay", "")
		testkit.Must(w.source.Teardown(w.t.Context(), w.route+"@replay"))(w.t)

		w.Exec(emit(true, "outbox", message("a")))
		excerpt = w.plan(relay.RangeRequest{From: relay.Bound{Named: relay.AtCheckpoint}, To: relay.Bound{Named: relay.Latest}})
		w.expectExcerpt(excerpt, w.route+"@replay", "a")
		w.deliver("a")
		w.expectExcerpt(excerpt, w.route+"@replay", "a")
	})
}

// A reset's preview and doctor load the checkpoint, and only then look at the slot.
func TestSlotThatFollowedALaterCheckpointIsNoGap(t *testing.T) {
	onWAL(t, "", func(w *wal) {
		w.begin(postgres.WALConfig{}, relay.Earliest)
		loaded := w.at
		w.deliver("")
		w.close()
		w.awaitFreeSlot()
		w.Exec(fmt.Sprintf("INSERT INTO relay.routes (route, position) VALUES ('%s', '%s')", w.route, w.at))
		check := func() error {
			reader, err := w.source.Open(w.t.Context(), relay.ReadOptions{From: loaded, Log: slog.New(slog.DiscardHandler), Report: func(relay.Metric, float64) {}})
			if err == nil {
				reader.Close()
			}
			return err
		}
		testkit.Check(w.t, check())
		w.Exec(insert("a"))
		w.Exec("SELECT pg_replication_slot_advance(slot, pg_current_wal_lsn()) FROM relay.slots")
		expectRefusal(w.t, check(), "has moved on")
	})
}
