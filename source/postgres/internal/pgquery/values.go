package pgquery

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay/format"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// binaryRow gives a row in binary form, whether it came from a binary cursor or as text.
type binaryRow struct {
	values [][]byte
	buffer []byte
}

// convert changes booleans, integers, transaction ids, timestamptz and bytea. Values of other types stay as they came.
// The result is valid until the next call.
func (r *binaryRow) convert(fields []pgconn.FieldDescription, values [][]byte) ([][]byte, error) {
	r.values = append(r.values[:0], values...)
	r.buffer = r.buffer[:0]
	for i, text := range values {
		if len(text) == 0 || fields[i].Format == pgx.BinaryFormatCode {
			continue
		}
		start := len(r.buffer)
		var number int64
		var err error
		switch fields[i].DataTypeOID {
		case pgtype.BoolOID:
			r.buffer = append(r.buffer, 0)
			if text[0] == 't' {
				r.buffer[start] = 1
			}
		case pgtype.Int4OID, pgtype.OIDOID, pgtype.XIDOID:
			number, err = strconv.ParseInt(string(text), 10, 64)
			r.buffer = binary.BigEndian.AppendUint32(r.buffer, uint32(number))
		case pgtype.Int8OID:
			number, err = strconv.ParseInt(string(text), 10, 64)
			r.buffer = binary.BigEndian.AppendUint64(r.buffer, uint64(number))
		case pgtype.XID8OID:
			var txid uint64
			txid, err = strconv.ParseUint(string(text), 10, 64)
			r.buffer = binary.BigEndian.AppendUint64(r.buffer, txid)
		case pgtype.TimestamptzOID:
			number, err = parseTimestamp(text)
			r.buffer = binary.BigEndian.AppendUint64(r.buffer, uint64(number))
		case pgtype.ByteaOID:
			r.buffer, err = DecodeBytea(r.buffer, text)
			// An empty value must not become nil, which is NULL.
			if r.buffer == nil {
				r.buffer = []byte{}
			}
		default:
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("cannot read column %s of a result from Postgres: %w", fields[i].Name, err)
		}
		r.values[i] = r.buffer[start:]
	}
	return r.values, nil
}

// parseTimestamp reads a timestamptz that was printed with DateStyle ISO and TimeZone UTC. It returns microseconds since 2000.
func parseTimestamp(text []byte) (int64, error) {
	switch string(text) {
	case "infinity":
		return math.MaxInt64, nil
	case "-infinity":
		return math.MinInt64, nil
	}
	rest, beforeChrist := bytes.CutSuffix(text, []byte(" BC"))
	rest, valid := bytes.CutSuffix(rest, []byte("+00"))
	const separators = "-- ::."
	var parts [len(separators) + 1]int
	at, digits := 0, 0
	for _, c := range rest {
		switch {
		case '0' <= c && c <= '9' && digits < 6:
			parts[at] = parts[at]*10 + int(c-'0')
			digits++
		case at < len(separators) && c == separators[at]:
			at++
			digits = 0
		default:
			valid = false
		}
	}
	if !valid || at < len(separators)-1 {
		return 0, fmt.Errorf("%q is not a time in UTC", string(text))
	}
	for ; digits < 6; digits++ {
		parts[6] *= 10
	}
	if beforeChrist {
		parts[0] = 1 - parts[0]
	}
	const year2000 = 946684800
	seconds := time.Date(parts[0], time.Month(parts[1]), parts[2], parts[3], parts[4], parts[5], 0, time.UTC).Unix() - year2000
	return seconds*1e6 + int64(parts[6]), nil
}

// Int64 reads a bigint in binary form.
func Int64(value []byte) int64 { return int64(binary.BigEndian.Uint64(value)) }

// Timestamp reads a timestamptz in binary form. NULL and infinity give the zero time.
func Timestamp(value []byte) time.Time {
	if value == nil || Int64(value) == math.MaxInt64 || Int64(value) == math.MinInt64 {
		return time.Time{}
	}
	return pgoutput.Time(Int64(value))
}

var errNotHex = errors.New("the server did not print a bytea in hex; " +
	"check that nothing between relay and Postgres changes the setting bytea_output")

// DecodeBytea appends the bytes of a bytea that was printed with bytea_output hex.
func DecodeBytea(buffer, text []byte) ([]byte, error) {
	digits, isHex := bytes.CutPrefix(text, []byte(format.HexPrefix))
	decoded, err := hex.AppendDecode(buffer, digits)
	if !isHex || err != nil {
		return buffer, errNotHex
	}
	return decoded, nil
}
