package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"

	"github.com/relay/relay"
)

// Source follows a file to which an application appends one event a line. A line is committed once its newline is written.
type Source struct {
	path     string
	store    func(route string) relay.Store
	features relay.SourceFeatures
}

var _ relay.Source = (*Source)(nil)

// Start returns the position at the file's start, or after its last complete line.
func (s *Source) Start(ctx context.Context, _ string, at relay.Point) (relay.Position, error) {
	if at == relay.Latest {
		return s.End(ctx)
	}
	return position{Kind: kind}.encode(), nil
}

// End returns the position after the last complete line.
func (s *Source) End(context.Context) (relay.Position, error) {
	file, err := os.Open(s.path)
	if err != nil {
		return "", relay.Misconfigured.Wrap(fmt.Errorf("%w; check the key path", err))
	}
	defer file.Close()
	offset, err := file.Seek(0, io.SeekEnd)
	for last := []byte{0}; err == nil && offset > 0; offset-- {
		_, err = file.ReadAt(last, offset-1)
		if last[0] == '\n' {
			break
		}
	}
	if err != nil {
		return "", err
	}
	end, err := positionAt(file, offset)
	return end.encode(), err
}

// Reached compares the offsets.
func (*Source) Reached(at, end relay.Position) bool {
	current, err := parsePosition(at)
	wanted, endErr := parsePosition(end)
	return err == nil && endErr == nil && current.Offset >= wanted.Offset
}

// Open checks that the file still has the position.
func (s *Source) Open(_ context.Context, options relay.ReadOptions) (relay.Reader, error) {
	at, err := parsePosition(options.From)
	if err != nil {
		return nil, err
	}
	file, err := s.openAt(at)
	if err != nil {
		return nil, err
	}
	return &reader{source: s, options: options, at: at}, file.Close()
}

// Store returns the store of a route's checkpoint, lease and parked events.
func (s *Source) Store(route string) relay.Store { return s.store(route) }

// Features lists what the source can do besides reading.
func (s *Source) Features() relay.SourceFeatures { return s.features }

// openAt opens the file, and returns a gap unless it has the same bytes before the position as when the position was made.
func (s *Source) openAt(at position) (*os.File, error) {
	file, err := os.Open(s.path)
	if err != nil {
		return nil, relay.Misconfigured.Wrap(fmt.Errorf("%w; check the key path", err))
	}
	found, err := positionAt(file, at.Offset)
	if errors.Is(err, io.EOF) || err == nil && found != at {
		err = relay.Gapf("%s has been truncated or replaced since byte %d was read", s.path, at.Offset)
	}
	if err != nil {
		_ = file.Close() // Nothing was written.
		return nil, err
	}
	return file, nil
}

const kind = "jsonl"

// position is a place between two lines.
type position struct {
	// Kind tells this source's positions from those of other sources.
	Kind   string `json:"kind"`
	Offset int64  `json:"offset"`
	// Checksum is that of up to 1 KiB before Offset. It tells the file from one that has replaced it.
	Checksum uint32 `json:"checksum"`
}

func positionAt(file *os.File, offset int64) (position, error) {
	before := make([]byte, min(offset, 1024))
	_, err := file.ReadAt(before, offset-int64(len(before)))
	return position{Kind: kind, Offset: offset, Checksum: crc32.ChecksumIEEE(before)}, err
}

func (p position) encode() relay.Position {
	text, _ := json.Marshal(p) // Strings and numbers always encode.
	return relay.Position(text)
}

func parsePosition(text relay.Position) (position, error) {
	var p position
	if json.Unmarshal([]byte(text), &p) != nil || p.Kind != kind || p.Offset < 0 {
		return p, relay.Gapf("the checkpoint is damaged, or is from another type of source")
	}
	return p, nil
}
