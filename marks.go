package relay

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
)

const (
	marksVersion = 1
	// maxMarks is far above what a route settles ahead. It keeps a damaged
	// run length from exhausting memory.
	maxMarks = 1 << 24
)

var errDamagedMarks = errors.New("the list of settled events is damaged")

// EncodeMarks packs ascending marks. After a version byte, each run of
// consecutive marks is three unsigned varints: the rise in Major, the first
// Minor (counted from the previous run's last if Major did not rise), and the length.
func EncodeMarks(marks []Mark) []byte {
	data := []byte{marksVersion}
	var previous Mark
	for len(marks) > 0 {
		first, length := marks[0], 1
		for length < len(marks) && marks[length] == (Mark{Major: first.Major, Minor: first.Minor + uint64(length)}) {
			length++
		}
		if first.Major != previous.Major {
			previous.Minor = 0
		}
		data = binary.AppendUvarint(data, first.Major-previous.Major)
		data = binary.AppendUvarint(data, first.Minor-previous.Minor)
		data = binary.AppendUvarint(data, uint64(length))
		previous, marks = marks[length-1], marks[length:]
	}
	return data
}

// DecodeMarks reverses EncodeMarks.
func DecodeMarks(data []byte) ([]Mark, error) {
	if len(data) == 0 {
		return nil, nil
	}
	if data[0] != marksVersion {
		return nil, fmt.Errorf("the list of settled events has format %d, which this release cannot read", data[0])
	}
	var marks []Mark
	var previous Mark
	for data = data[1:]; len(data) > 0; {
		var fields [3]uint64
		for i := range fields {
			value, size := binary.Uvarint(data)
			if size <= 0 {
				return nil, errDamagedMarks
			}
			fields[i], data = value, data[size:]
		}
		rise, offset, length := fields[0], fields[1], fields[2]
		if rise > 0 {
			previous.Minor = 0
		}
		first := Mark{Major: previous.Major + rise, Minor: previous.Minor + offset}
		if first.Compare(previous) < 0 || length == 0 || length > uint64(maxMarks-len(marks)) || length-1 > math.MaxUint64-first.Minor {
			return nil, errDamagedMarks
		}
		for i := range length {
			previous = Mark{Major: first.Major, Minor: first.Minor + i}
			marks = append(marks, previous)
		}
	}
	return marks, nil
}
