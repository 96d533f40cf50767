package wal

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// A stub's Ref is stored while it is parked. It is an outbox row's seq, or one of these and then JSON.
const changePrefix, rowPrefix = outbox.ChangePrefix, "row:"

// longestRef is within what the index on relay.parked takes.
const longestRef = 2500

// changeRef points at an event in the WAL.
type changeRef struct {
	Slot string `json:"slot"`
	// Database is a plan's. The first release stored none.
	Database string `json:"database,omitempty"`
	Commit   lsn    `json:"commit"`
	// Micros is the commit's time, which differs on a history that forked and reused the LSN.
	Micros int64 `json:"micros"`
	// Change is the index at which its change begins, and Index its own.
	Change uint32 `json:"change"`
	Index  uint32 `json:"index"`
	// Settings stands for the config under which it was too large.
	Settings string `json:"settings"`
	// Seq is set if an outbox has the row too, for now. The application may yet delete it.
	Seq string `json:"seq,omitempty"`
}

// rowRef points at a row that a snapshot, or a backfill by key, could not load.
type rowRef struct {
	Slot    string   `json:"slot"`
	Table   uint32   `json:"table"`
	Columns []string `json:"columns"`
	Key     []string `json:"key"`
	// At is where in the WAL the route was.
	At lsn `json:"at"`
	// Database is as in changeRef.
	Database string `json:"database,omitempty"`
	// Files is the scan's, if Key is the row's location.
	Files string `json:"files,omitempty"`
}

func (c changeRef) String() string { return encodeRef(c, changePrefix) }

func (r rowRef) String() string { return encodeRef(r, rowPrefix) }

func encodeRef[Ref changeRef | rowRef](ref Ref, prefix string) string {
	text, _ := json.Marshal(ref) // Strings and numbers always encode.
	return prefix + string(text)
}

func parseRef[Ref changeRef | rowRef](text, prefix string) (ref Ref, matches bool) {
	body, matches := strings.CutPrefix(text, prefix)
	return ref, matches && json.Unmarshal([]byte(body), &ref) == nil
}

// lacksCopy reports whether an event is a stub with none of its contents.
func lacksCopy(event *relay.Event) bool { return event.Fault != nil && event.Payload == nil }

// settings changes with all that can make an event of the WAL fit.
func (s *Source) settings() string {
	return dedupe.EventID(fmt.Sprint(s.Limits.EventSize, s.Tables, s.Mapping))[:8]
}

// referToChange lets the stubs of the change at r.place be parked, and keeps their WAL.
func (r *reader) referToChange(events []*relay.Event) {
	for _, event := range events {
		if strings.HasPrefix(event.Ref(), rowPrefix) {
			continue // See followUnsentRow.
		}
		if event.Ref() != "" {
			event.Fault.RefOrigin = outbox.Reference{Origin: r.at.Origin, Version: outbox.Version{TxID: r.place.xid}}.String()
		}
		if !lacksCopy(event) {
			continue
		}
		ref := changeRef{
			Slot: r.at.Slot, Database: r.at.Database, Commit: r.place.commit, Micros: r.place.time.UnixMicro(),
			Change: r.place.index, Index: uint32(event.Mark.Minor), Settings: r.source.settings(), Seq: event.Ref(),
		}
		switch {
		case r.at.Stretch == nil:
			r.keep(r.place.commit)
			ref.attach(event)
		case r.options.Route != "":
			// A replay reads the event again through the slot that it copies, which already keeps that WAL.
			ref.Slot = r.at.Stretch.Base
			event.Fault.Ref = ref.String()
		}
	}
}

func (c changeRef) attach(stub *relay.Event) {
	stub.SetFault(fmt.Errorf("%w; the route's slot keeps all WAL from there on, until the event is sent or skipped", stub.Err()))
	stub.Fault.Ref = c.String()
}

// referToRow lets a row's stub be parked, unless its key is too long to store.
func (r *reader) referToRow(event *relay.Event, table changes.Table, layout *rowchange.Layout, row relay.Row) {
	if !lacksCopy(event) || r.at.Stretch != nil {
		return
	}
	ref := rowRef{Slot: r.at.Slot, Table: table.OID, Columns: table.Key, Key: layout.Values(row, table.Key), At: r.at.LSN, Database: r.at.Database}
	if table.IsByLocation() {
		ref.Files = r.at.Scan.Files
	}
	if ref.Key != nil && len(ref.String()) <= longestRef {
		event.Fault.Ref = ref.String()
	}
}
