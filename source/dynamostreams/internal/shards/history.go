package shards

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/archive"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

var _ relay.History = (*Source)(nil)

// rangeEnd is the part of a range's position that says where the range ends.
type rangeEnd struct {
	// Reading begins at about First, and has passed the end once it has drained Until.
	First stamp `json:"first"`
	Until stamp `json:"until"`
	// Through has each shard's last record, or wholeShard. If it is nil, the changes from Before on are left out instead.
	Through map[string]string `json:"through"`
	Before  stamp             `json:"before,omitempty"`
	// Ahead has the shards in which the end has passed records out of turn; see progress.
	Ahead map[string]progress `json:"ahead,omitempty"`
}

const wholeShard = "*"

// excludes reports whether a record lies past the end. It takes the shard's progress just after the record.
func (e *rangeEnd) excludes(shard progress, record *capture.Record) bool {
	switch {
	case e == nil:
		return false
	case e.Through == nil:
		return !record.Time.Before(e.Before.time())
	}
	if ahead := e.Ahead[shard.ID]; ahead.Base == shard.Base && slices.Contains(ahead.Ahead, shard.Count) {
		return false
	}
	last := e.Through[shard.ID]
	return last != wholeShard && (last == "" || capture.CompareSequences(record.Sequence, last) > 0)
}

// trimHorizon is the time of the oldest record that the stream may still have.
func (s streamState) trimHorizon() time.Time { return s.now.Add(-s.retention) }

// checkReaches returns a gap unless the stream has all that follows a position.
func (s streamState) checkReaches(at position) error {
	earliest := archive.Moment(s.trimHorizon().Add(slack*time.Second).Truncate(time.Second)) + ", or `earliest`"
	switch {
	case at.Stream != s.id:
		return archive.Unreachable("it belongs to a stream that the table no longer feeds", earliest)
	case at.oldestUnread().time().Before(s.trimHorizon()):
		return archive.Unreachable(fmt.Sprintf("the stream keeps records for %s", s.retention), earliest)
	}
	return nil
}

// rangeStart returns the position at request.From, with no end.
func (s *Source) rangeStart(ctx context.Context, request relay.RangeRequest) (at position, state streamState, err error) {
	state, err = s.readState(ctx)
	given := request.Position(request.From)
	if err == nil && request.From.Named == relay.Latest {
		given, err = s.PositionAt(ctx, relay.Latest)
	}
	if err != nil {
		return at, state, err
	}
	at = s.newPosition(state)
	if !request.From.Time.IsZero() {
		at.Began = max(1, min(stampOf(request.From.Time), at.Began+1))
		at.Latest = true
	} else if given != "" {
		at, err = parsePosition(given, s.config.Kind)
	}
	at.End = nil
	// At the checkpoint, the reader is the better judge of a gap.
	if err == nil && request.From.Named != relay.AtCheckpoint {
		err = state.checkReaches(at)
	}
	return at, state, err
}

// Plan implements relay.History. A range has the stream's records, and never a scan.
func (s *Source) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	at, state, err := s.rangeStart(ctx, request)
	if err != nil {
		return relay.Range{}, err
	}
	if at.Segments > 0 {
		at.Segments = 0
		at.Shards = nil
	}
	if !request.Endless() {
		if at.End, err = s.findEnd(state, request); err != nil {
			return relay.Range{}, err
		}
		at.End.First = at.oldestUnread()
		if request.From.Named == relay.Earliest {
			at.End.First = stampOf(state.trimHorizon())
		}
	}
	omitted := relay.Omissions{Partial: true, Gone: state.trimHorizon().Add(slack * time.Second)}
	if s.config.Segments > 0 {
		omitted.Before = time.Now() // A scan's events come first, with the times of their reading.
	}
	unordered := s.config.Capture.Mode == capture.Outbox && !s.config.viaKinesis()
	return relay.Range{Position: at.encode(), Unordered: unordered, Omissions: omitted}, nil
}

func (s *Source) findEnd(state streamState, request relay.RangeRequest) (*rangeEnd, error) {
	// The service's time is known only to the second.
	soon := stampOf(state.now) + 1
	given := request.Position(request.To)
	switch {
	case request.To.Named == relay.Earliest:
		return &rangeEnd{}, nil
	case request.To.Named == relay.Latest:
		return &rangeEnd{Until: soon, Before: soon}, nil
	case given == "":
		before := min(stampOf(request.To.Time)+1, soon)
		return &rangeEnd{Until: min(before+slack, soon), Before: before}, nil
	}
	to, err := parsePosition(given, s.config.Kind)
	if err == nil && to.Stream != state.id {
		err = state.checkReaches(to)
	}
	if err != nil || to.Segments > 0 {
		return &rangeEnd{}, err
	}
	shards := newLineage(&to.header, to.Shards)
	shards.merge(state.shards, nil, state.now)
	end := &rangeEnd{Through: map[string]string{}, Ahead: map[string]progress{}}
	for id := range shards.ancestors(slices.Collect(maps.Keys(shards.byID))) {
		end.Through[id] = wholeShard
	}
	for _, shard := range to.Shards {
		end.Through[shard.ID] = shard.After
		if shard.Done != 0 {
			end.Through[shard.ID] = wholeShard
		}
		if len(shard.Ahead) > 0 {
			end.Ahead[shard.ID] = shard
			end.Until = soon + 1
		}
		end.Until = min(max(end.Until, shard.Seen+slack, shard.At+slack), soon+1)
	}
	return end, nil
}

// Read implements relay.History.
func (s *Source) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	return s.Open(ctx, options)
}

// Progress implements relay.History.
func (s *Source) Progress(position relay.Position) float64 {
	at, err := parsePosition(position, s.config.Kind)
	if err != nil || at.End == nil {
		return 0
	}
	return archive.Fraction(at.Drained, at.End.First, at.End.Until)
}

// Pin can do nothing, since a stream keeps its records for a fixed time.
func (*Source) Pin(context.Context, string, string) error { return nil }

// Cost implements relay.History.
func (s *Source) Cost(ctx context.Context, savepoint relay.Savepoint) (relay.SavepointCost, error) {
	state, err := s.readState(ctx)
	if err != nil {
		return relay.SavepointCost{}, err
	}
	at, lost := parsePosition(savepoint.Position, s.config.Kind)
	if lost == nil {
		lost = state.checkReaches(at)
	}
	if lost != nil {
		return relay.SavepointCost{Lost: lost.Error()}, nil //nolint:nilerr // That is the answer.
	}
	return relay.SavepointCost{Expires: at.oldestUnread().time().Add(state.retention)}, nil
}

// Move implements relay.History.
func (s *Source) Move(ctx context.Context, request relay.RangeRequest, _ func() error) (relay.Position, error) {
	at, _, err := s.rangeStart(ctx, request)
	if err != nil {
		return "", err
	}
	return at.encode(), nil
}
