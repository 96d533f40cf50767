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

// The kinds of entry, in the order in which those of one id are met.
const (
	owed = iota
	undue
	parked
	sent
	replayed
)

// Ledger gathers what the source has and what the sink holds, on disk. It is for one goroutine.
//
// An entry is the two halves of an id's hash, a kind, a serial number, the hash of
// an event's aggregate or the number of a message's log, and the place of its memo.
type Ledger struct {
	seeds   [2]maphash.Seed
	entries sorter
	memos   *scratch
	buffer  []byte
	serial  uint64
	logs    map[string]uint64
	// oldest is the time of the oldest event that is owed.
	oldest time.Time
}

// memo is what a sample or an excuse needs to know of an entry.
type memo struct {
	Sample
	written time.Time
	lane    relay.Lane
}

// Sample names an event at fault, as far as it is known.
type Sample struct {
	ID            string `json:"id"`
	AggregateType string `json:"aggregate_type,omitempty"`
	AggregateID   string `json:"aggregate_id,omitempty"`
	// Place is where the sink has it.
	Place string `json:"place,omitempty"`
}

// NewLedger takes about 25 MiB of memory, and 300 bytes of temporary files for each event.
func NewLedger() (*Ledger, error) {
	memos, err := newScratch()
	return &Ledger{seeds: [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}, entries: sorter{runLength: 1 << 18}, memos: memos, logs: map[string]uint64{}}, err
}

// Close frees the files.
func (l *Ledger) Close() {
	l.entries.close()
	_ = l.memos.file.Close()
}

func (l *Ledger) add(id string, kind, group uint64, m memo) error {
	l.serial++
	return l.entries.add(entry{maphash.String(l.seeds[0], id), maphash.String(l.seeds[1], id), kind, l.serial, group, l.write(m)})
}

// Owe takes, in the source's order, an event that the route's checkpoint has passed.
func (l *Ledger) Owe(event *relay.Event, lane relay.Lane) error {
	if event.Fault == nil && (l.oldest.IsZero() || event.Time.Before(l.oldest)) {
		l.oldest = event.Time
	}
	return l.addEvent(event, owed, lane)
}

// Allow takes, in order and after those that are owed, an event that may have been sent or not.
func (l *Ledger) Allow(event *relay.Event) error { return l.addEvent(event, undue, relay.Lane{}) }

func (l *Ledger) addEvent(event *relay.Event, kind uint64, lane relay.Lane) error {
	aggregate := maphash.Comparable(l.seeds[0], [2]string{event.AggregateType, event.AggregateID})
	return l.add(event.ID, kind, aggregate, memo{Sample{ID: event.ID, AggregateType: event.AggregateType, AggregateID: format.Text(event.AggregateID)}, event.Time, lane})
}

// Excuse takes the id of an event that is parked.
func (l *Ledger) Excuse(id string) error { return l.add(id, parked, 0, memo{}) }

// Receive takes a message, in its log's order.
func (l *Ledger) Receive(receipt relay.Receipt) error {
	log, known := l.logs[receipt.Log]
	if !known {
		log = uint64(len(l.logs))
		l.logs[receipt.Log] = log
	}
	kind := uint64(sent)
	if receipt.Replayed {
		kind = replayed
	}
	return l.add(receipt.ID, kind, log, memo{Sample: Sample{ID: receipt.ID, Place: receipt.Log + " at " + receipt.Offset}, written: receipt.Written})
}

const longestText = 250

func short(text string) string { return text[:min(len(text), longestText)] }

// write stores a memo as a time, a partition, and five texts that each follow a byte with their length.
func (l *Ledger) write(m memo) uint64 {
	l.buffer = binary.LittleEndian.AppendUint64(l.buffer[:0], uint64(m.written.UnixMicro()))
	l.buffer = binary.LittleEndian.AppendUint32(l.buffer, uint32(m.lane.Partition))
	for _, text := range [...]string{m.ID, m.AggregateType, m.AggregateID, m.Place, m.lane.Destination} {
		l.buffer = append(append(l.buffer, byte(len(short(text)))), short(text)...)
	}
	return uint64(l.memos.append(l.buffer))<<16 | uint64(len(l.buffer))
}

func (l *Ledger) read(e entry) (m memo, err error) {
	data := make([]byte, e[5]&0xffff)
	if _, err := l.memos.file.ReadAt(data, int64(e[5]>>16)); err != nil {
		return m, fmt.Errorf("reading a temporary file: %w", err)
	}
	m.written, m.lane.Partition = time.UnixMicro(int64(binary.LittleEndian.Uint64(data))), int32(binary.LittleEndian.Uint32(data[8:]))
	data = data[12:]
	for _, text := range []*string{&m.ID, &m.AggregateType, &m.AggregateID, &m.Place, &m.lane.Destination} {
		size := 1 + int(data[0])
		*text, data = strings.ToValidUTF8(string(data[1:size]), "\uFFFD"), data[size:]
	}
	return m, nil
}

// sample joins what is known of an event and of its message.
func (l *Ledger) sample(entries ...entry) (joined Sample, err error) {
	for _, e := range entries {
		m, err := l.read(e)
		if err != nil {
			return joined, err
		}
		joined = Sample{cmp.Or(joined.ID, m.ID), cmp.Or(joined.AggregateType, m.AggregateType), cmp.Or(joined.AggregateID, m.AggregateID), cmp.Or(joined.Place, m.Place)}
	}
	return joined, nil
}
