// Package audit compares the events that a source has with the messages that a sink holds.
// It sorts both on disk by a hash of the event's id, so its memory does not grow with their number.
package audit

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// The kinds of entry. The entries of one id sort in this order.
const (
	expectedEvent = iota
	optionalEvent
	unsentEvent
	liveMessage
	replayedMessage
)

// entry is an event or a message. Its fields are in the order in which they sort.
type entry struct {
	idHash [2]uint64
	kind   uint64
	// serial rises with each entry that is added.
	serial uint64
	// group is the hash of an event's aggregate, the number of a message's log, or an Unsent.
	group   uint64
	details detailsRef
}

func (e entry) row() row {
	return row{e.idHash[0], e.idHash[1], e.kind, e.serial, e.group, uint64(e.details)}
}

func entryOf(r row) entry {
	return entry{idHash: [2]uint64{r[0], r[1]}, kind: r[2], serial: r[3], group: r[4], details: detailsRef(r[5])}
}

// details are the parts of an entry that are read only if something is wrong with it.
type details struct {
	sample  Sample
	written time.Time
	lane    relay.Lane
}

// detailsRef has an offset in the file of details, and in its low 16 bits a length.
type detailsRef uint64

// Sample names an event that an audit has counted, as far as it is known.
type Sample struct {
	ID            string `json:"id"`
	AggregateType string `json:"aggregate_type,omitempty"`
	AggregateID   string `json:"aggregate_id,omitempty"`
	// Place is where the sink has it.
	Place string `json:"place,omitempty"`
}

// Ledger collects events and messages. It is for one goroutine.
type Ledger struct {
	seeds   [2]maphash.Seed
	entries sorter
	details *tempFile
	buffer  []byte
	serial  uint64
	// logs numbers the sink's logs, such as partitions.
	logs map[string]uint64
	// oldest is the time of the oldest expected event.
	oldest time.Time
}

// NewLedger takes about 25 MiB of memory, and 300 bytes of temporary files for each event.
func NewLedger() (*Ledger, error) {
	file, err := newTempFile()
	if err != nil {
		return nil, err
	}
	seeds := [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}
	return &Ledger{seeds: seeds, entries: sorter{runLength: 1 << 18}, details: file, logs: map[string]uint64{}}, nil
}

// Close frees the files.
func (l *Ledger) Close() {
	l.entries.close()
	_ = l.details.file.Close()
}

// AddExpected takes, in the source's order, an event that the route's checkpoint has passed.
func (l *Ledger) AddExpected(event *relay.Event, lane relay.Lane) error {
	if event.Fault == nil && (l.oldest.IsZero() || event.Time.Before(l.oldest)) {
		l.oldest = event.Time
	}
	return l.addEvent(event, expectedEvent, lane)
}

// AddOptional takes, in the source's order, an event that may or may not have been sent.
func (l *Ledger) AddOptional(event *relay.Event) error {
	return l.addEvent(event, optionalEvent, relay.Lane{})
}

// Unsent is a known reason for which a sink lacks an event. If an event has several, the first one counts.
type Unsent uint8

// The reasons that a route's store can give.
const (
	Parked Unsent = iota
	Deferred
	Skipped
	Expired
	DeadLettered
	unsentCount
)

// AddUnsent takes the id of an event that the sink need not have.
func (l *Ledger) AddUnsent(id string, why Unsent) error {
	return l.add(id, unsentEvent, uint64(why), details{})
}

// AddMessage takes a message, in its log's order.
func (l *Ledger) AddMessage(receipt relay.Receipt) error {
	log, known := l.logs[receipt.Log]
	if !known {
		log = uint64(len(l.logs))
		l.logs[receipt.Log] = log
	}
	kind := uint64(liveMessage)
	if receipt.Replayed {
		kind = replayedMessage
	}
	sample := Sample{ID: receipt.ID, Place: receipt.Log + " at " + receipt.Offset}
	return l.add(receipt.ID, kind, log, details{sample: sample, written: receipt.Written})
}

func (l *Ledger) addEvent(event *relay.Event, kind uint64, lane relay.Lane) error {
	aggregate := maphash.Comparable(l.seeds[0], [2]string{event.AggregateType, event.AggregateID})
	sample := Sample{ID: event.ID, AggregateType: event.AggregateType, AggregateID: format.Text(event.AggregateID)}
	return l.add(event.ID, kind, aggregate, details{sample: sample, written: event.Time, lane: lane})
}

func (l *Ledger) add(id string, kind, group uint64, d details) error {
	l.serial++
	idHash := [2]uint64{maphash.String(l.seeds[0], id), maphash.String(l.seeds[1], id)}
	return l.entries.add(entry{idHash: idHash, kind: kind, serial: l.serial, group: group, details: l.writeDetails(d)}.row())
}

func (d *details) texts() [5]*string {
	return [5]*string{&d.sample.ID, &d.sample.AggregateType, &d.sample.AggregateID, &d.sample.Place, &d.lane.Destination}
}

// writeDetails stores a time, a partition, and the texts. Each text is cut short, and follows a byte with its length.
func (l *Ledger) writeDetails(d details) detailsRef {
	const longestText = 250
	l.buffer = binary.LittleEndian.AppendUint64(l.buffer[:0], uint64(d.written.UnixMicro()))
	l.buffer = binary.LittleEndian.AppendUint32(l.buffer, uint32(d.lane.Partition))
	for _, text := range d.texts() {
		length := min(len(*text), longestText)
		l.buffer = append(l.buffer, byte(length))
		l.buffer = append(l.buffer, (*text)[:length]...)
	}
	return detailsRef(l.details.append(l.buffer))<<16 | detailsRef(len(l.buffer))
}

func (l *Ledger) readDetails(ref detailsRef) (d details, err error) {
	data := make([]byte, ref&0xffff)
	if _, err := l.details.file.ReadAt(data, int64(ref>>16)); err != nil {
		return d, fmt.Errorf("reading a temporary file: %w", err)
	}
	d.written = time.UnixMicro(int64(binary.LittleEndian.Uint64(data)))
	d.lane.Partition = int32(binary.LittleEndian.Uint32(data[8:]))
	data = data[12:]
	for _, text := range d.texts() {
		end := 1 + int(data[0])
		*text = strings.ToValidUTF8(string(data[1:end]), "\uFFFD")
		data = data[end:]
	}
	return d, nil
}

// sample joins what is known of an event and of its message.
func (l *Ledger) sample(refs ...detailsRef) (joined Sample, err error) {
	for _, ref := range refs {
		d, err := l.readDetails(ref)
		if err != nil {
			return joined, err
		}
		joined.ID = cmp.Or(joined.ID, d.sample.ID)
		joined.AggregateType = cmp.Or(joined.AggregateType, d.sample.AggregateType)
		joined.AggregateID = cmp.Or(joined.AggregateID, d.sample.AggregateID)
		joined.Place = cmp.Or(joined.Place, d.sample.Place)
	}
	return joined, nil
}
