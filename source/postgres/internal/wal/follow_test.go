package wal

import (
	"encoding/binary"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/replication"
)

func TestKeepaliveInsideATransactionIsIgnored(t *testing.T) {
	r := &reader{watcher: &watcher{source: &Source{Prefix: "p", Limits: outbox.Limits{EventSize: 100}}, options: relay.ReadOptions{BatchBytes: 1 << 20}}}
	r.capture = &messageCapture{r, "UTF8"}
	begin := append(binary.BigEndian.AppendUint64([]byte("B"), 100), make([]byte, 12)...)
	message := []byte("M\x01" + "01234567" + "p\x00\x00\x00\x00\x02{}")
	var batch collector
	for _, frame := range []replication.Frame{{Data: begin}, {Data: message}, {End: 200}, {Data: message}} {
		if err := r.apply(t.Context(), frame, &batch); err != nil {
			t.Fatal(err)
		}
	}
	if len(batch.events) != 2 || r.at.LSN != 100 || r.at.Skip != 2 {
		t.Errorf("%d events, and the position is %+v", len(batch.events), r.at.progress)
	}
}

func TestDerivedIDDiffersOnAnotherHistory(t *testing.T) {
	first := place{generation: 1, commit: 100, index: 2, xid: 3, time: time.Unix(4, 0), record: 90, table: 7}
	otherXID, otherTime, otherGeneration := first, first, first
	otherXID.xid, otherTime.time, otherGeneration.generation = 5, time.Unix(4, 1000), 2
	if id := first.id(); id == otherXID.id() || id == otherTime.id() || id != otherGeneration.id() || id != "f733ffa3-bd33-86e1-a3b6-f1a32b82ace3" {
		t.Error(id)
	}
}
