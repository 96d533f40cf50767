package pgoutput

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outline"
)

// maxPrefixSize bounds what Shrink keeps of a logical message's prefix.
const maxPrefixSize = 1024

// roomForKeys is how far past its limit Shrink goes for values that may be a row's key.
const roomForKeys = 16 * relay.MaxKeySize

// Small is the size of a value that is kept of a row that is too large.
const Small = 1024

// Shrink reads one message, which ends where source does, and returns it with
// every value that would take it past the limit marked as omitted. Small values
// are always kept, so that the row can still be named, as is a logical message's outline.
func Shrink(source io.Reader, limit int) ([]byte, error) {
	s := shrinker{source: source, limit: limit}
	switch kind := Kind(s.keep(1)[0]); kind {
	case Insert, Update, Delete:
		s.keep(4)
		for tag := s.keep(1)[0]; s.err == nil; tag = s.keep(1)[0] {
			if s.row(); tag == 'N' || kind == Delete {
				break
			}
		}
	case Logical:
		s.logical()
	default:
		s.err = errors.Join(s.err, errMalformed)
	}
	if s.err != nil {
		return nil, fmt.Errorf("cannot read a large replication message: %w", s.err)
	}
	if surplus, err := io.Copy(io.Discard, source); err != nil || surplus > 0 {
		return nil, fmt.Errorf("cannot read a large replication message: %w", errors.Join(err, errMalformed))
	}
	return s.kept, nil
}

type shrinker struct {
	source io.Reader
	limit  int
	kept   []byte
	err    error
}

func (s *shrinker) keep(size int) []byte {
	start := len(s.kept)
	s.kept = slices.Grow(s.kept, size)[:start+size]
	if s.err == nil {
		_, s.err = io.ReadFull(s.source, s.kept[start:])
	}
	return s.kept[start:]
}

// value reads a length and so many bytes, and reports whether it kept them. If not, they go to omitted.
func (s *shrinker) value(omitted io.Writer) bool {
	size := int(binary.BigEndian.Uint32(s.keep(4)))
	if s.err != nil {
		return false
	}
	if size <= Small || len(s.kept)+size <= s.limit || size <= relay.MaxKeySize && len(s.kept)+size <= s.limit+roomForKeys {
		s.keep(size)
		return true
	}
	_, s.err = io.CopyN(omitted, s.source, int64(size))
	return false
}

func (s *shrinker) row() {
	const maxColumns = 1664
	count := binary.BigEndian.Uint16(s.keep(2))
	if count > maxColumns {
		s.err = errMalformed
	}
	for ; count > 0 && s.err == nil; count-- {
		if at := len(s.kept); relay.ValueState(s.keep(1)[0]) == relay.ValueText && !s.value(io.Discard) {
			s.kept[at] = byte(relay.ValueOmitted)
		}
	}
}

func (s *shrinker) logical() {
	flags := len(s.kept)
	s.keep(1 + 8)
	for s.err == nil && s.keep(1)[0] != 0 {
		s.kept = s.kept[:min(len(s.kept), maxPrefixSize)]
	}
	var naming outline.Writer
	if !s.value(&naming) {
		s.kept[flags] |= omittedFlag
		s.kept = append(s.kept, naming.Object()...)
	}
}
