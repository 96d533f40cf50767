package route_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/relay/relay"
)

// simSource is the model source as one process reaches it.
type simSource struct {
	modelSource
	p *process
}

func (m simSource) Start(ctx context.Context, route string, at relay.Point) (relay.Position, error) {
	return exchange(ctx, m.p, sourcePeer, "locate", func() (relay.Position, error) { return m.modelSource.Start(ctx, route, at) })
}

func (m simSource) End(ctx context.Context) (relay.Position, error) {
	return m.Start(ctx, "", relay.Latest)
}

func (m simSource) Open(ctx context.Context, options relay.ReadOptions) (relay.Reader, error) {
	return exchange(ctx, m.p, sourcePeer, "open", func() (relay.Reader, error) {
		// A request that lands after its session has ended gives a reader that nobody uses.
		if ctx.Err() == nil {
			m.p.sim.checkParkedStubs(m.p, options.Parked)
		}
		reader := simReader{modelReader: &modelReader{world: m.world, options: options, idleWait: time.Second}, p: m.p}
		if m.p.sim.removing {
			return &removingReader{simReader: reader, pages: index(options.From)}, nil
		}
		reader.at = index(options.From)
		return confirmingReader{reader}, nil
	})
}

func (m simSource) Features() relay.SourceFeatures { return relay.SourceFeatures{Fetch: m.fetch} }

// fetch returns the stub again until its event is repaired.
func (m simSource) fetch(ctx context.Context, stub *relay.Event) (*relay.Event, error) {
	s := m.p.sim
	return exchange(ctx, m.p, sourcePeer, "fetch", func() (*relay.Event, error) { return s.asRead(new(*s.original(stub.Ref()))), nil })
}

// errTooLarge is the fault of an event that the source returns as a stub.
var errTooLarge = relay.Rejected.Wrap(errors.New("too large to load"))

// asRead returns a stub in place of an event that the source cannot load.
func (s *sim) asRead(event *relay.Event) *relay.Event {
	if !errors.Is(s.eventFaults[event.ID], errTooLarge) {
		return event
	}
	stub := *event
	stub.Payload = nil
	stub.Fault = &relay.Fault{Err: errTooLarge, Ref: event.ID}
	return &stub
}

type simReader struct {
	*modelReader
	p *process
}

func (r simReader) next(ctx context.Context, read func() relay.Batch) (relay.Batch, error) {
	s := r.p.sim
	r.waitForCommit(ctx)
	return exchange(ctx, r.p, sourcePeer, "read", func() (relay.Batch, error) {
		batch := read()
		for i, event := range batch.Events {
			batch.Events[i] = s.asRead(event)
		}
		return batch, nil
	})
}

// confirmingReader may drop what it is told is stored, as a replication slot does.
type confirmingReader struct{ simReader }

func (r confirmingReader) Next(ctx context.Context) (relay.Batch, error) { return r.next(ctx, r.page) }

func (r confirmingReader) Commit(committed relay.Committed) {
	s, position := r.p.sim, committed.Position
	s.locked(func() {
		s.checkParkedStubs(r.p, committed.Parked)
		if !r.p.dead && index(position) > index(s.stored.Position) {
			s.fail("the source is told of position %s, but %s is stored", position, s.stored.Position)
		}
	})
}

// removingReader returns every event that has not been removed. Its position only counts pages.
type removingReader struct {
	simReader
	pages int
	left  []pagedEvent
	due   []relay.Mark
}

type pagedEvent struct {
	page int
	mark relay.Mark
}

func (r *removingReader) Next(ctx context.Context) (relay.Batch, error) {
	s := r.p.sim
	return r.next(ctx, func() relay.Batch {
		for _, mark := range r.due {
			s.removed[mark.Minor] = true
		}
		r.left = slices.DeleteFunc(r.left, func(e pagedEvent) bool { return slices.Contains(r.due, e.mark) })
		for r.due = nil; r.at < len(s.events) && s.removed[uint64(r.at)]; {
			r.at++
		}
		batch := r.page()
		r.pages++
		batch.Events = slices.DeleteFunc(batch.Events, func(event *relay.Event) bool { return s.removed[event.Mark.Minor] })
		for _, event := range batch.Events {
			r.left = append(r.left, pagedEvent{r.pages, event.Mark})
		}
		batch.Position = relay.Position(strconv.Itoa(r.pages))
		return batch
	})
}

func (r *removingReader) Features() relay.ReaderFeatures {
	return relay.ReaderFeatures{AwaitingRemoval: r.awaitingRemoval}
}

func (r *removingReader) awaitingRemoval(before relay.Position) (marks []relay.Mark) {
	r.p.sim.locked(func() {
		for _, e := range r.left {
			if e.page <= index(before) {
				marks = append(marks, e.mark)
			}
		}
	})
	return marks
}

func (r *removingReader) Commit(committed relay.Committed) {
	s, settled := r.p.sim, committed.Settled
	s.locked(func() {
		s.checkParkedStubs(r.p, committed.Parked)
		for _, mark := range settled {
			if !r.p.dead && !s.passed[mark.Minor] {
				s.fail("the source is told to remove %s, which no stored checkpoint has passed", s.events[mark.Minor].ID)
			}
		}
		r.due = settled
	})
}
