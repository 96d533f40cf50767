package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// largestKeptPayload bounds the memory of a search. Only the sink's choice of a lane gets to see a payload.
const largestKeptPayload = 16 << 10

// eventSearch is an ExplainRequest at work on one pipeline.
type eventSearch struct {
	name    string
	request ExplainRequest
	routes  []*routeSearch

	// rows are what the source's Search has found, in order. searched is set if there was such a search.
	rows     []relay.Found
	searched bool
	// streamed has the events that only a reader has returned, by id.
	streamed map[string]*relay.Event
	// others are the ids that only a store or a sink has, in the order of their finding.
	others []string
	// known has each id of those three, with the number of rows that have it. Ids are cut as a store cuts them.
	known     map[string]int
	truncated bool
}

// routeSearch is one route's part of an eventSearch.
type routeSearch struct {
	*storedRoute
	search *eventSearch
	// failure is why the route's state or its source could not be read.
	failure error
	caveats []string

	traces  map[string]*trace
	change  identity.Change
	resets  []Reset
	records recordReach
}

// trace is all that one route's source, store and sink say of an event.
type trace struct {
	// found has no Event if the source no longer has it, and no SideOf unless the source's Search has found it.
	found relay.Found
	// side is as seen from the route's checkpoint.
	side relay.Side
	// mayPredate is set if the event lies before the checkpoint even if the route began after it.
	mayPredate bool

	stored    *ParkedEvent
	inReplays []RouteFate
	records   []droplog.Record
	messages  []message
	// absent is set if the sink was read to its end, has dropped nothing that matters, and lacks the event.
	absent bool
}

func newEventSearch(request ExplainRequest, routes []*storedRoute) *eventSearch {
	s := &eventSearch{name: pipelineOf(routes[0]), request: request, streamed: map[string]*relay.Event{}, known: map[string]int{}}
	for _, r := range routes {
		s.routes = append(s.routes, &routeSearch{storedRoute: r, search: s, traces: map[string]*trace{}})
	}
	return s
}

// run reads in the order in which an event moves: from the source to the store, and from there to the
// records or the sink. So an event that a running route moves meanwhile is found in one place or in two.
func (s *eventSearch) run(ctx context.Context) {
	s.each(func(r *routeSearch) error { return r.loadState(ctx) })
	searchErr := s.searchRows(ctx)
	s.each(func(r *routeSearch) error { return cmp.Or(searchErr, r.locate(ctx)) })
	// A route that is behind may have shown an event that the others have passed.
	s.each(func(r *routeSearch) error {
		for id := range s.streamed {
			if r.trace(id).found.Event == nil {
				return r.locate(ctx)
			}
		}
		return nil
	})
	for _, r := range s.routes {
		// The store may know an event although the source cannot be read.
		if r.record.Renewal != "" {
			r.failure = cmp.Or(r.failure, r.readStore(ctx))
		}
	}
	s.readSinks(ctx)
}

// each does a step for the routes that have not failed.
func (s *eventSearch) each(step func(*routeSearch) error) {
	for _, r := range s.routes {
		if r.failure == nil {
			r.failure = step(r)
		}
	}
}

func (r *routeSearch) loadState(ctx context.Context) (err error) {
	if err := r.load(ctx); err != nil {
		return err
	}
	if r.change, err = r.stores().LastChange(ctx, r.config.Key); err != nil {
		return err
	}
	r.resets, err = r.readResets(ctx)
	return err
}

func (r *routeSearch) trace(id string) *trace {
	if r.traces[id] == nil {
		r.traces[id] = &trace{}
	}
	return r.traces[id]
}

// ids lists the events, the oldest first. Those that the source no longer has are older than those that it has.
func (s *eventSearch) ids() []string {
	ids := slices.Clone(s.others)
	listed := map[string]bool{}
	for _, row := range s.rows {
		if id := state.Abridge(row.Event.ID); !listed[id] {
			listed[id] = true
			ids = append(ids, id)
		}
	}
	bySequence := func(a, b string) int {
		return cmp.Or(cmp.Compare(s.streamed[a].Sequence, s.streamed[b].Sequence), cmp.Compare(a, b))
	}
	return append(ids, slices.SortedFunc(maps.Keys(s.streamed), bySequence)...)
}

// matches takes texts that may be cut short.
func (s *eventSearch) matches(id, aggregateID string) bool {
	if s.request.ID != "" {
		return state.Abridge(id) == state.Abridge(s.request.ID)
	}
	return state.Abridge(aggregateID) == state.Abridge(s.request.AggregateID)
}

// admit reports whether an event that a store or a sink has is one to explain, and adds it to the others if it is new.
func (s *eventSearch) admit(id, aggregateID string) bool {
	if _, known := s.known[id]; known {
		return true
	}
	if !s.matches(id, aggregateID) {
		return false
	}
	if len(s.others) == s.request.Limit {
		s.truncated = true
		return false
	}
	s.known[id] = 0
	s.others = append(s.others, id)
	return true
}

// searchRows serves all the pipeline's routes, since they share the source.
func (s *eventSearch) searchRows(ctx context.Context) error {
	search := s.routes[0].config.Source.Features().Search
	if search == nil || !slices.ContainsFunc(s.routes, func(r *routeSearch) bool { return r.failure == nil }) {
		return nil
	}
	request := relay.SearchRequest{ID: s.request.ID, AggregateID: s.request.AggregateID, Limit: s.request.Limit + 1}
	err := search(ctx, request, func(found relay.Found) {
		found.Event = lighten(found.Event)
		s.rows = append(s.rows, found)
	})
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	if len(s.rows) > s.request.Limit {
		s.rows, s.truncated = s.rows[1:], true
	}
	for _, row := range s.rows {
		s.known[state.Abridge(row.Event.ID)]++
	}
	s.searched = true
	return err
}

func lighten(event *relay.Event) *relay.Event {
	if len(event.Payload) <= largestKeptPayload {
		return event
	}
	// The event's texts may share their memory with the payload.
	light := *event
	light.Payload = []byte("{}")
	light.Change = nil
	for _, text := range []*string{&light.ID, &light.AggregateType, &light.AggregateID, &light.Type, &light.Sequence} {
		*text = string([]byte(*text))
	}
	return &light
}

// locate finds on which side of the route's checkpoint each event lies.
func (r *routeSearch) locate(ctx context.Context) error {
	s := r.search
	features := r.config.Source.Features()
	undecided := false
	for _, row := range s.rows {
		t := r.trace(state.Abridge(row.Event.ID))
		t.found = row
		t.side = row.SideOf(r.record.Position, r.record.Settled)
		if r.record.Position == "" && features.ConsumedBy == "" && !features.SlotPerRoute {
			t.side = relay.After
		}
		undecided = undecided || t.side == relay.SideUnknown
	}
	// The WAL also has the events whose rows were deleted.
	if s.searched && (!features.SlotPerRoute || !undecided && s.request.ID != "" && len(s.rows) > 0) {
		return nil
	}
	earlier := maps.Clone(s.streamed)
	if err := r.readAhead(ctx); errors.Is(err, relay.ErrGap) {
		r.caveat("the source no longer has all that follows the checkpoint: %v", err)
		return nil
	} else if err != nil {
		return err
	}
	// What was there before the reading, and does not follow the checkpoint, lies before it.
	for _, t := range r.traces {
		if t.found.SideOf != nil && t.side == relay.SideUnknown {
			t.side = relay.Before
		}
	}
	r.readBehind(ctx)
	for id, event := range earlier {
		if t := r.trace(id); t.found.Event == nil && r.record.Position != "" {
			*t = trace{found: relay.Found{Event: event}, side: relay.Before, mayPredate: true}
		}
	}
	return nil
}

func (r *routeSearch) caveat(text string, arguments ...any) {
	if caveat := r.config.Name + ": " + fmt.Sprintf(text, arguments...) + "."; !slices.Contains(r.caveats, caveat) {
		r.caveats = append(r.caveats, caveat)
	}
}

// readAhead reads from the route's checkpoint to the source's end.
func (r *routeSearch) readAhead(ctx context.Context) error {
	take := func(event *relay.Event) {
		if t := r.take(event); t != nil && isSettled(event, r.record.Settled) {
			t.side = relay.Before
		} else if t != nil {
			t.side = relay.After
		}
	}
	source := r.config.Source
	if source.Features().History != nil {
		_, err := r.readMatching(ctx, atCheckpoint, latest, take)
		return err
	}
	span := relay.Range{Position: r.record.Position, Generation: 1}
	if span.Position == "" {
		var err error
		if span.Position, err = route.FirstPosition(ctx, r.config); err != nil {
			return err
		}
	}
	return readBatches(ctx, source.Open, span, nil, func(batch relay.Batch) error {
		r.eachMatching(batch, take)
		if batch.CaughtUp {
			return errStopReading
		}
		return nil
	})
}

// readBehind reads the history before the checkpoint, apart from rows that have been searched. A failure is only a caveat.
func (r *routeSearch) readBehind(ctx context.Context) {
	s := r.search
	features := r.config.Source.Features()
	if features.History == nil || r.record.Position == "" || s.request.ID != "" && r.trace(state.Abridge(s.request.ID)).found.Event != nil {
		return
	}
	from := earliest
	if features.SlotPerRoute && (s.searched || features.Search == nil) {
		saved := slices.IndexFunc(r.pins, func(pin Pin) bool { return pin.position != "" && !pin.isReplay() })
		if saved < 0 {
			return
		}
		from = relay.Bound{Position: r.pins[saved].position}
	}
	var taken []*trace
	span, err := r.readMatching(ctx, from, atCheckpoint, func(event *relay.Event) {
		if t := r.take(event); t != nil && t.side == relay.SideUnknown {
			t.side = relay.Before
			taken = append(taken, t)
		}
	})
	for _, t := range taken {
		t.mayPredate = from == earliest && !span.Before.IsZero()
		if span.Overlong {
			t.side = relay.SideUnknown
		}
	}
	if err != nil {
		r.caveat("cannot read the history before the checkpoint: %v", err)
	}
}

// readMatching reads a range with no filter. It plans again if a running route has moved its slot before the reading began.
func (r *routeSearch) readMatching(ctx context.Context, from, to relay.Bound, visit func(*relay.Event)) (span relay.Range, err error) {
	for range maxPlans {
		if span, err = r.planRange(ctx, from, to); err != nil {
			break
		}
		span.Generation = 1
		// Settled rows may have been deleted, which is no gap. A reader of the WAL has no need to know them.
		var settled []relay.Mark
		if span.Position == r.record.Position && !r.config.Source.Features().SlotPerRoute {
			settled = r.record.Settled
		}
		err = readBatches(ctx, r.config.Source.Features().History.Read, span, settled, func(batch relay.Batch) error {
			r.eachMatching(batch, visit)
			return nil
		})
		if !errors.Is(err, relay.ErrGap) {
			break
		}
	}
	return span, err
}

func (r *routeSearch) eachMatching(batch relay.Batch, visit func(*relay.Event)) {
	s := r.search
	for _, event := range batch.Events {
		if _, known := s.known[event.ID]; known || s.matches(event.ID, format.Text(event.AggregateID)) {
			visit(event)
		}
	}
}

// take returns the trace of an event that a reader has returned, or nil if the search has all the events that it may.
func (r *routeSearch) take(event *relay.Event) *trace {
	s := r.search
	id := state.Abridge(event.ID)
	_, known := s.known[id]
	if !known && (s.truncated || len(s.streamed) == s.request.Limit) {
		s.truncated = true
		return nil
	}
	t := r.trace(id)
	if t.found.Event == nil {
		t.found.Event = lighten(format.Render(event))
	}
	if !known {
		s.known[id] = 0
		s.streamed[id] = t.found.Event
	}
	return t
}

// settledAfter is a time before which the route cannot have settled the event. It is zero if none is known.
func (t *trace) settledAfter() time.Time {
	if !t.found.Consumed.IsZero() {
		return t.found.Consumed
	}
	// A time that has not come yet is not the true one.
	const clockSkew = time.Minute
	if event := t.found.Event; event != nil && time.Until(event.Time) < clockSkew && !t.found.Undated {
		return event.Time
	}
	return time.Time{}
}
