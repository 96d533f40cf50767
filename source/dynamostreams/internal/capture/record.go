package capture

import (
	"errors"
	"math"
	"strconv"
	"strings"
	"time"
)

// Origin says how a record was read.
type Origin uint8

// The origins differ in their times, their ids and their encoding of binary values.
const (
	FromStreams Origin = iota
	FromKinesis
	FromScan
)

// SequenceDigits is the longest sequence number of DynamoDB Streams.
const SequenceDigits = 40

// Record is one change of one item. Its JSON shares memory with the reply that it came in.
type Record struct {
	Origin Origin
	// Sequence is the record's place in its shard. In a scan it is the item's key.
	Sequence string
	// Time is when the item changed, and Arrived when the record entered its shard.
	Time, Arrived time.Time
	// Scan tells one scan's items from another's, since an item may have changed and changed back in between.
	Scan int64

	raw                 []byte
	eventID, table      JSON
	action              string
	keys, before, after JSON
	expired             bool
	identity            string
	// err says why the record cannot be understood.
	err error
}

var actions = map[string]string{"INSERT": "insert", "MODIFY": "update", "REMOVE": "delete"}

// parse reads the envelope that Streams and Kinesis share, and returns its time as written.
func (r *Record) parse(envelope JSON) (created float64) {
	for name, value := range envelope.Members() {
		switch string(name.Bytes()) {
		case "eventID":
			r.eventID = value
		case "eventName":
			r.action = actions[string(value.Bytes())]
		case "tableName":
			r.table = value
		case "userIdentity":
			// Streams capitalises these names, and Kinesis does not.
			r.expired = value.Get("PrincipalId").Text()+value.Get("principalId").Text() == "dynamodb.amazonaws.com"
		case "dynamodb":
			created = r.parseChange(value)
		}
	}
	if !(created > 0 && created < 1e17) {
		created = 0
		if r.Origin == FromKinesis {
			r.err = errors.New("it has no usable ApproximateCreationDateTime")
		}
	}
	if r.action == "" || !r.keys.is('{') {
		r.err = errors.New("it is not a change of a DynamoDB item")
	}
	return created
}

func (r *Record) parseChange(change JSON) (created float64) {
	for name, value := range change.Members() {
		switch string(name.Bytes()) {
		case "Keys":
			r.keys = value
		case "OldImage":
			r.before = value
		case "NewImage":
			r.after = value
		case "SequenceNumber":
			r.Sequence = value.Text()
		case "ApproximateCreationDateTime":
			created, _ = strconv.ParseFloat(string(value), 64) // The caller refuses zero.
		}
	}
	return created
}

// unixTime takes seconds, milliseconds or microseconds, which lie far apart for any date after 1973.
func unixTime(number float64) time.Time {
	switch {
	case number == 0:
		return time.Time{}
	case number < 1e11:
		number *= 1e6
	case number < 1e14:
		number *= 1e3
	}
	return time.UnixMicro(int64(math.Round(number)))
}

// StreamsRecord reads an element of a GetRecords reply. It fails only if the
// record has no place in its shard; any other fault becomes a stub.
func StreamsRecord(envelope JSON) (Record, error) {
	r := Record{Origin: FromStreams, raw: envelope}
	r.Time = unixTime(r.parse(envelope))
	r.Arrived = r.Time
	if r.Sequence == "" || len(r.Sequence) > SequenceDigits || strings.Trim(r.Sequence, "0123456789") != "" {
		return r, errors.New("a record has no usable sequence number")
	}
	return r, nil
}

// KinesisRecord reads the data of a Kinesis record, which anyone may have put there.
func KinesisRecord(sequence string, arrived time.Time, data []byte) Record {
	r := Record{Origin: FromKinesis, Arrived: arrived, raw: data}
	envelope, _ := Check(data) // Nil is no change either.
	r.Time = unixTime(r.parse(envelope))
	if r.err != nil {
		r.Time = arrived
	}
	r.Sequence = sequence
	return r
}

// ScannedRecord is an item that a scan found at the given time.
func ScannedRecord(item JSON, keyNames []string, at time.Time) Record {
	keys := item.only(keyNames)
	return Record{Origin: FromScan, Sequence: string(keys), Time: at, Arrived: at, raw: item, action: "snapshot", keys: keys, after: item}
}

func (r *Record) hasItem() bool { return r.keys != nil || r.before != nil || r.after != nil }

// Size is the length of the record as it was read.
func (r *Record) Size() int { return len(r.raw) }
