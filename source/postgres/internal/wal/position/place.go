package position

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/source/postgres/internal/wal/config"
)

// Place is where in the WAL a change is: its transaction's commit, and its index in that transaction.
// The change's own LSN could not order events, since it may be lower than one of the transaction before.
type Place struct {
	Generation uint32
	Commit     LSN
	Index      uint32
	XID        uint32
	Time       time.Time
	// Record is the change's own LSN.
	Record LSN
	// Table is the OID of the changed table, or 0 for a logical message.
	Table uint32
}

// Plus returns a later place in the same transaction.
func (p Place) Plus(indexes int) Place {
	p.Index += uint32(indexes)
	return p
}

// AppendSequence appends the Sequence of the place's event.
func (p Place) AppendSequence(buffer []byte) []byte {
	return relay.AppendSequence(buffer, p.Generation, relay.PhaseStream, uint64(p.Commit), p.Index)
}

// Mark returns the Mark of the place's event.
func (p Place) Mark() relay.Mark { return relay.Mark{Major: uint64(p.Commit), Minor: uint64(p.Index)} }

// EventID is the same on a promoted standby, and differs on a history that forked and reused the LSN.
// Index counts only what one publication lets through, so the id also has the record and the table,
// which tell apart what two pipelines read from one transaction.
func (p Place) EventID() string {
	var parts [4*8 + 4]byte
	binary.BigEndian.PutUint64(parts[:], uint64(p.Commit))
	binary.BigEndian.PutUint64(parts[8:], uint64(p.XID)<<32|uint64(p.Index))
	binary.BigEndian.PutUint64(parts[16:], uint64(p.Time.UnixMicro()))
	binary.BigEndian.PutUint64(parts[24:], uint64(p.Record))
	binary.BigEndian.PutUint32(parts[32:], p.Table)
	return dedupe.EventID(Kind, string(parts[:]))
}

// Stamp sets an event's id, time, sequence and mark from the place, and calls LocateFault.
func (p Place) Stamp(event *relay.Event) {
	var sequence [relay.SequenceSize]byte
	event.ID = p.EventID()
	event.Time = p.Time
	event.Sequence = string(p.AppendSequence(sequence[:0]))
	event.Mark = p.Mark()
	p.LocateFault(event)
}

// LocateFault adds the place to the error of a stub. It does nothing to another event.
func (p Place) LocateFault(event *relay.Event) {
	if event.Fault != nil {
		event.SetFault(fmt.Errorf("change %d of transaction %d, committed at %s: %w", p.Index, p.XID, p.Commit, event.Err()))
	}
}

// ChangeSource says where a typed change at the place came from.
func (p Place) ChangeSource(cfg *config.Config, options relay.ChangeOptions) relay.ChangeSource {
	return relay.ChangeSource{
		Connector:   "postgresql",
		Name:        cmp.Or(cfg.TopicPrefix, options.Pipeline),
		Database:    cmp.Or(cfg.Connection.Database, cfg.Connection.User),
		Commit:      uint64(p.Commit),
		Record:      uint64(p.Record),
		Transaction: uint64(p.XID),
	}
}

// KeyMark is the Mark of a row that was read by a query, whose place in the WAL a restart would change.
// Its top bit is set, unlike that of any commit's LSN.
func KeyMark(table uint32, scan LSN, key string) relay.Mark {
	input := binary.BigEndian.AppendUint32(make([]byte, 0, 64), table)
	input = binary.BigEndian.AppendUint64(input, uint64(scan))
	sum := sha256.Sum256(append(input, key...))
	return relay.Mark{Major: binary.BigEndian.Uint64(sum[:]) | 1<<63, Minor: binary.BigEndian.Uint64(sum[8:])}
}
