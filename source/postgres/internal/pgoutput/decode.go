// Package pgoutput decodes version 1 of Postgres's logical replication messages.
//
// pglogrepl has a decoder too, but it copies every column and can panic on short input.
package pgoutput

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
)

// Kind is a message's first byte.
type Kind byte

// The kinds that carry something relay uses.
const (
	Begin    Kind = 'B'
	Commit   Kind = 'C'
	Describe Kind = 'R'
	Insert   Kind = 'I'
	Update   Kind = 'U'
	Delete   Kind = 'D'
	Truncate Kind = 'T'
	Logical  Kind = 'M'
	Type     Kind = 'Y'

	origin Kind = 'O'
)

// Column is a part of a Relation.
type Column struct {
	Name string
	Type uint32
	// Modifier is the type's length or precision as Postgres encodes it, or -1.
	Modifier int32
	// Identity is set on the columns that an old row carries.
	Identity bool
}

// Relation is a table's shape at the time of the changes that follow it.
type Relation struct {
	ID           uint32
	Schema, Name string
	FullIdentity bool
	Columns      []Column
}

// TypeName comes before a Relation, for each column whose type is not built in.
type TypeName struct {
	OID uint32
	// Schema and Name are those of the base type, if the type is a domain. Schema is empty for pg_catalog.
	Schema, Name string
}

// Message has the fields of its Kind. All but Relation and TypeName share the decoded bytes,
// and last until the next Decode.
type Message struct {
	Kind Kind
	// LSN is where the commit record starts for Begin, and where it ends for Commit.
	LSN  uint64
	Time time.Time // Begin
	XID  uint32    // Begin

	Relation *Relation // Describe
	TypeName TypeName  // Type

	// Table is the Relation.ID of an Insert, Update or Delete. A row that was not sent is empty.
	Table    uint32
	Old, New []relay.Value
	// WholeOld is false if only Old's identity columns mean anything.
	WholeOld bool

	Tables []uint32 // Truncate

	Transactional bool // Logical
	Prefix        []byte
	Content       relay.Value
	// Outline is what Shrink kept of Content, if Shrink omitted it.
	Outline []byte
}

const (
	transactionalFlag = 1
	omittedFlag       = 0x80 // See Shrink.
)

var errMalformed = errors.New("it is cut short or malformed")

// Decode reads a message into m, reusing its slices.
func (m *Message) Decode(data []byte) error {
	in := input{rest: data}
	m.Kind, m.Old, m.New, m.Tables = Kind(in.byte()), m.Old[:0], m.New[:0], m.Tables[:0]
	switch m.Kind {
	case Begin:
		m.LSN, m.Time, m.XID = in.uint64(), Time(int64(in.uint64())), in.uint32()
	case Commit:
		in.take(1 + 8)
		m.LSN = in.uint64()
		in.take(8)
	case Describe:
		m.Relation = in.relation()
	case Insert, Update, Delete:
		m.decodeChange(&in)
	case Truncate:
		count := in.uint32()
		for in.take(1); count > 0 && !in.failed; count-- {
			m.Tables = append(m.Tables, in.uint32())
		}
	case Logical:
		flags := in.byte()
		in.take(8)
		m.Transactional, m.Prefix = flags&transactionalFlag != 0, in.string()
		if size := int(in.uint32()); flags&omittedFlag == 0 {
			m.Content = relay.Value{State: relay.ValueText, Text: in.take(size)}
			m.Outline = nil
		} else {
			m.Content = relay.Value{State: relay.ValueOmitted, Size: size}
			m.Outline = in.take(len(in.rest))
		}
	case Type:
		m.TypeName = TypeName{OID: in.uint32(), Schema: string(in.string()), Name: string(in.string())}
	case origin:
		return nil
	default:
		in.failed = true
	}
	if in.failed || len(in.rest) > 0 {
		return fmt.Errorf("cannot decode a replication message of kind %q: %w", byte(m.Kind), errMalformed)
	}
	return nil
}

func (m *Message) decodeChange(in *input) {
	m.Table = in.uint32()
	tag := in.byte()
	if m.WholeOld = tag == 'O'; m.Kind != Insert && (tag == 'O' || tag == 'K') {
		if m.Old = in.row(m.Old); m.Kind == Delete {
			return
		}
		tag = in.byte()
	}
	in.failed = in.failed || tag != 'N' || m.Kind == Delete
	m.New = in.row(m.New)
}

// Time converts Postgres's microseconds since the year 2000.
func Time(micros int64) time.Time {
	const postgresEpoch = 946_684_800
	return time.Unix(postgresEpoch+micros/1e6, micros%1e6*1e3).UTC()
}

// input yields zeros once it has run out, so that only its end needs checking.
type input struct {
	rest   []byte
	failed bool
}

var zeros [8]byte

func (in *input) take(size int) []byte {
	if size < 0 || size > len(in.rest) {
		in.rest, in.failed = nil, true
		return zeros[:]
	}
	taken := in.rest[:size:size]
	in.rest = in.rest[size:]
	return taken
}

func (in *input) byte() byte     { return in.take(1)[0] }
func (in *input) uint16() uint16 { return binary.BigEndian.Uint16(in.take(2)) }
func (in *input) uint32() uint32 { return binary.BigEndian.Uint32(in.take(4)) }
func (in *input) uint64() uint64 { return binary.BigEndian.Uint64(in.take(8)) }

func (in *input) string() []byte {
	text := in.take(bytes.IndexByte(in.rest, 0))
	in.take(1)
	return text
}

func (in *input) relation() *Relation {
	relation := &Relation{ID: in.uint32(), Schema: string(in.string()), Name: string(in.string()), FullIdentity: in.byte() == 'f'}
	for count := in.uint16(); count > 0 && !in.failed; count-- {
		relation.Columns = append(relation.Columns, Column{Identity: in.byte()&1 != 0, Name: string(in.string()), Type: in.uint32(), Modifier: int32(in.uint32())})
	}
	return relation
}

// row reads a tuple. The states of a relay.Value are the protocol's tags, apart from ValueOmitted, which Shrink writes.
func (in *input) row(values []relay.Value) []relay.Value {
	for count := in.uint16(); count > 0 && !in.failed; count-- {
		value := relay.Value{State: relay.ValueState(in.byte())}
		switch value.State {
		case relay.ValueText:
			value.Text = in.take(int(in.uint32()))
		case relay.ValueOmitted:
			value.Size = int(in.uint32())
		case relay.ValueNull, relay.ValueUnchanged:
		default:
			in.failed = true
		}
		values = append(values, value)
	}
	return values
}
