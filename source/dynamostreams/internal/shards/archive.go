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

// stretch is the part of an excerpt's position that says where it ends.
type stretch struct {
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

// excludes takes a shard's progress just after the record.
func (s *stretch) excludes(shard progress, record *capture.Record) bool {
	switch {
	case s == nil:
		return false
	case s.Through == nil:
		return !record.Time.Before(s.Before.time())
	}
	if end := s.Ahead[shard.ID]; end.Base == shard.Base && slices.Contains(end.Ahead, shard.Count) {
		return false
	}
	last := s.Through[shard.ID]
	return last != wholeShard && (last == "" || capture.CompareSequences(record.Sequence, last) > 0)
}

// glimpse is the stream as of one moment.
type glimpse struct {
	Stream
	listed []Shard
	now    time.Time
}

func (s *Source) glimpse(ctx context.Context) (g glimpse, err error) {
	service, err := s.Connect(ctx)
	if err != nil {
		return g, err
	}
	c := &client{Source: s, service: service, report: func(relay.Metric, float64) {}}
	if g.Stream, err = c.describe(ctx); err == nil {
		// The listing also sets the clock.
		g.listed, err = c.list(ctx, g.ID)
	}
	g.now = service.Now()
	return g, err
}

// check makes sure that the stream has all that follows a position.
func (g glimpse) check(at position) error {
	horizon := g.now.Add(-g.Retention)
	earliest := archive.Moment(horizon.Add(slack*time.Second).Truncate(time.Second)) + ", or `earliest`"
	switch {
	case at.Stream != g.ID:
		return archive.Unreachable("it belongs to a stream that the table no longer feeds", earliest)
	case at.oldestOwed().time().Before(horizon):
		return archive.Unreachable(fmt.Sprintf("the stream keeps records for %s", g.Retention), earliest)
	}
	return nil
}

func (s *Source) start(ctx context.Context, g glimpse, request relay.RangeRequest) (at position, err error) {
	given := request.Position(request.From)
	if request.From.Named == relay.Latest {
		if given, err = s.Locate(ctx, relay.Latest); err != nil {
			return at, err
		}
	}
	at.header = header{Kind: s.Kind, Version: positionVersion, Stream: g.ID, Began: stampOf(g.now)}
	if t := request.From.Time; !t.IsZero() {
		at.Began, at.Latest = max(1, min(stampOf(t), at.Began+1)), true
	} else if given != "" {
		if at, err = parsePosition(given, s.Kind); err != nil {
			return at, err
		}
	}
	if request.From.Named == relay.AtCheckpoint {
		return at, nil // Its reader is the better judge of a gap.
	}
	return at, g.check(at)
}

// Plan implements relay.History. An excerpt has the stream's records, and never a scan.
func (s *Source) Plan(ctx context.Context, request relay.RangeRequest) (relay.Range, error) {
	g, err := s.glimpse(ctx)
	if err != nil {
		return relay.Range{}, err
	}
	at, err := s.start(ctx, g, request)
	if err != nil {
		return relay.Range{}, err
	}
	if at.Segments > 0 {
		at.Segments, at.Shards = 0, nil
	}
	horizon := g.now.Add(-g.Retention)
	if at.Stretch = nil; !request.Endless() {
		if at.Stretch, err = s.end(g, request); err != nil {
			return relay.Range{}, err
		}
		if at.Stretch.First = at.oldestOwed(); request.From.Named == relay.Earliest {
			at.Stretch.First = stampOf(horizon)
		}
	}
	omitted := relay.Omissions{Partial: true, Gone: horizon.Add(slack * time.Second)}
	if s.Segments > 0 {
		omitted.Before = time.Now() // A scan's events come first, with the times of their reading.
	}
	unordered := s.Capture.Mode == capture.Outbox && !s.viaKinesis()
	return relay.Range{Position: relay.Position(mustMarshal(at)), Unordered: unordered, Omissions: omitted}, nil
}

func (s *Source) end(g glimpse, request relay.RangeRequest) (*stretch, error) {
	// The service's time is known only to the second.
	soon := stampOf(g.now) + 1
	given := request.Position(request.To)
	switch {
	case request.To.Named == relay.Earliest:
		return &stretch{}, nil
	case request.To.Named == relay.Latest:
		return &stretch{Until: soon, Before: soon}, nil
	case given == "":
		before := min(stampOf(request.To.Time)+1, soon)
		return &stretch{Until: min(before+slack, soon), Before: before}, nil
	}
	end, err := parsePosition(given, s.Kind)
	if err == nil && end.Stream != g.ID {
		err = g.check(end)
	}
	if err != nil || end.Segments > 0 {
		return &stretch{}, err
	}
	family := newLineage(&end.header, end.Shards)
	family.learn(g.listed, nil, g.now)
	result := &stretch{Through: map[string]string{}, Ahead: map[string]progress{}}
	for id := range family.ancestors(slices.Collect(maps.Keys(family.byID))) {
		result.Through[id] = wholeShard
	}
	for _, shard := range end.Shards {
		if result.Through[shard.ID] = shard.After; shard.Done != 0 {
			result.Through[shard.ID] = wholeShard
		}
		if len(shard.Ahead) > 0 {
			result.Ahead[shard.ID], result.Until = shard, soon+1
		}
		result.Until = min(max(result.Until, shard.Seen+slack, shard.At+slack), soon+1)
	}
	return result, nil
}

// Read implements relay.History.
func (s *Source) Read(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	return s.Open(ctx, options)
}

// Progress implements relay.History.
func (s *Source) Progress(position relay.Position) float64 {
	at, err := parsePosition(position, s.Kind)
	if err != nil || at.Stretch == nil {
		return 0
	}
	return archive.Fraction(at.Drained, at.Stretch.First, at.Stretch.Until)
}

// Passed is part of the adapter's features.
func (s *Source) Passed(position relay.Position, written time.Time) bool {
	at, err := parsePosition(position, s.Kind)
	return err != nil || at.Drained >= stampOf(written)
}

// Pin can do nothing, since a stream keeps its records for a fixed time.
func (*Source) Pin(context.Context, string, string) error { return nil }

// Cost implements relay.History.
func (s *Source) Cost(ctx context.Context, pin relay.Savepoint) (relay.SavepointCost, error) {
	g, err := s.glimpse(ctx)
	if err != nil {
		return relay.SavepointCost{}, err
	}
	at, lost := parsePosition(pin.Position, s.Kind)
	if lost == nil {
		lost = g.check(at)
	}
	if lost != nil {
		return relay.SavepointCost{Lost: lost.Error()}, nil //nolint:nilerr // That is the answer.
	}
	return relay.SavepointCost{Expires: at.oldestOwed().time().Add(g.Retention)}, nil
}

// Move implements relay.History.
func (s *Source) Move(ctx context.Context, request relay.RangeRequest, _ func() error) (relay.Position, error) {
	g, err := s.glimpse(ctx)
	if err != nil {
		return "", err
	}
	at, err := s.start(ctx, g, request)
	at.Stretch = nil
	return relay.Position(mustMarshal(at)), err
}
