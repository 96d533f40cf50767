package position

import (
	"fmt"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/changes"
	"github.com/relay/relay/source/postgres/internal/stubref"
)

// maxRefSize is within what the index on relay.parked takes.
const maxRefSize = 2500

// ChangeRef points at an event in the WAL.
type ChangeRef struct {
	Slot string `json:"slot"`
	// Database is the Plan's. The first release stored none.
	Database string `json:"database,omitempty"`
	Commit   LSN    `json:"commit"`
	// Micros is the commit's time, which differs on a history that forked and reused the LSN.
	Micros int64 `json:"micros"`
	// Change is the index at which the event's change begins, and Index is the event's own.
	Change uint32 `json:"change"`
	Index  uint32 `json:"index"`
	// Settings is the Fingerprint of the config under which the event was a stub.
	Settings string `json:"settings"`
	// Seq is set if the outbox had the row too. The application may have deleted it since.
	Seq string `json:"seq,omitempty"`
}

// RowRef points at a row that a snapshot, or a backfill by key, could not load.
type RowRef struct {
	Slot    string   `json:"slot"`
	Table   uint32   `json:"table"`
	Columns []string `json:"columns"`
	Key     []string `json:"key"`
	// At is where in the WAL the route was.
	At LSN `json:"at"`
	// Database is as in ChangeRef.
	Database string `json:"database,omitempty"`
	// Files is the Scan's, if Key is the row's location.
	Files string `json:"files,omitempty"`
}

func (c ChangeRef) String() string { return stubref.Encode(stubref.Change, c) }

func (r RowRef) String() string { return stubref.Encode(stubref.Row, r) }

// ParseChangeRef reports false for a Ref of another kind.
func ParseChangeRef(text string) (ChangeRef, bool) {
	return stubref.Decode[ChangeRef](text, stubref.Change)
}

// ParseRowRef reports false for a Ref of another kind.
func ParseRowRef(text string) (RowRef, bool) { return stubref.Decode[RowRef](text, stubref.Row) }

// SlotOf returns the slot that a ChangeRef or a RowRef names, and "" for another Ref.
func SlotOf(ref string) string {
	if change, inWAL := ParseChangeRef(ref); inWAL {
		return change.Slot
	}
	row, _ := ParseRowRef(ref)
	return row.Slot
}

// LacksCopy reports whether an event is a stub with none of its contents.
func LacksCopy(event *relay.Event) bool { return event.Fault != nil && event.Payload == nil }

// Attach makes c the stub's Ref, and adds to the stub's error that the slot keeps WAL for it.
func (c ChangeRef) Attach(stub *relay.Event) {
	stub.SetFault(fmt.Errorf("%w; the route's slot keeps all WAL from there on, until the event is sent or skipped", stub.Err()))
	stub.Fault.Ref = c.String()
}

// RowReferrer is the type of Position.ReferToRow.
type RowReferrer func(event *relay.Event, table changes.Table, layout *rowchange.Layout, row relay.Row)

// ReferToRow gives a RowRef to the stub of a row that was read at this position, so that the stub can be parked.
// It does nothing in a Range, or if the row's key is too long to store.
func (p *Position) ReferToRow(event *relay.Event, table changes.Table, layout *rowchange.Layout, row relay.Row) {
	if !LacksCopy(event) || p.Range != nil {
		return
	}
	ref := RowRef{Slot: p.Slot, Table: table.OID, Columns: table.Key, Key: layout.Values(row, table.Key), At: p.LSN, Database: p.Database}
	if table.IsByLocation() {
		ref.Files = p.Scan.Files
	}
	if text := ref.String(); ref.Key != nil && len(text) <= maxRefSize {
		event.Fault.Ref = text
	}
}
