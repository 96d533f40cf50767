package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/audit"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// Audit is the result of reading a sink back.
type Audit struct {
	audit.Verdict
	Approximate bool `json:"approximate"`
	// Caveats say what could not be audited, and why.
	Caveats []string `json:"caveats"`
}

// verifier is one audit in progress.
type verifier struct {
	View
	ledger       *audit.Ledger
	writer       relay.Writer
	destinations map[string]relay.Coverage
	identified   bool
	// change is the route's last, if the audit begins there.
	change identity.Change
	show   func(stage string, progress Progress)
}

// Verify audits the sink against the source, from a point up to the checkpoint. The zero point is as far back as can be.
func (v View) Verify(ctx context.Context, from relay.Bound, show func(stage string, progress Progress)) (Audit, error) {
	if _, err := v.archive(); err != nil {
		return Audit{}, err
	}
	if passive := v.Sink.Features().Passive; passive != nil {
		v.Sink = passive()
	}
	// No route has the empty scope, so this fences no running writer.
	writer, err := route.Connect(ctx, v.Name, route.WithNotes(v.Sink, v.Record.Notes), &v.Tuning, "", func(_, _ string) {})
	if err != nil {
		return Audit{}, err
	}
	defer writer.Close()
	if writer.Features().Reread == nil {
		return Audit{}, errors.New("its sink cannot be read back without consuming its messages; Kafka, Kinesis and NATS can")
	}
	ledger, err := audit.NewLedger()
	if err != nil {
		return Audit{}, fmt.Errorf("%w; set TMPDIR to a folder with room", err)
	}
	defer ledger.Close()
	return (&verifier{View: v, ledger: ledger, writer: writer, destinations: map[string]relay.Coverage{}, show: show}).run(ctx, from)
}

// run reads in an order that is safe beside a running route: an event that is released
// meanwhile is still counted as parked, and one that is sent meanwhile is still known.
func (a *verifier) run(ctx context.Context, from relay.Bound) (result Audit, err error) {
	plan := func() (relay.Range, error) {
		excerpt, err := a.owed(ctx, from)
		if err == nil && excerpt.Overlong {
			err = errors.New("the WAL cannot tell which of the outbox's rows the route has passed; try again once `relay status` shows it caught up")
		}
		return excerpt, err
	}
	excerpt, err := plan()
	if err != nil {
		return result, err
	}
	for _, step := range []func() error{
		func() error { return a.readParked(ctx) },
		func() error { return a.readEarlier(ctx) },
		func() error { return a.readOwed(ctx, &excerpt, plan) },
		func() error { return a.readSink(ctx) },
		func() error { return a.readLater(ctx, &excerpt) },
	} {
		if err := step(); err != nil {
			return result, err
		}
	}
	a.show("comparing", Progress{})
	result.Approximate = excerpt.Approximate
	if result.Verdict, err = a.ledger.Judge(ctx, audit.Limits{Omissions: excerpt.Omissions, Unordered: excerpt.Unordered, Coverage: a.destinations}); err != nil {
		return result, err
	}
	switch {
	case result.Messages > 0 && !a.identified:
		return result, errors.New("none of its messages carries an event's id, which the format must for an audit")
	case result.Expected == 0 && result.Older > 0:
		return result, errors.New("the source has kept none of the events that the sink holds")
	}
	result.Caveats = a.caveats(result, excerpt)
	return result, nil
}

func (a *verifier) owed(ctx context.Context, from relay.Bound) (relay.Range, error) {
	checkpoint := relay.Bound{Named: relay.AtCheckpoint}
	if from != (relay.Bound{}) {
		return a.Plan(ctx, from, checkpoint)
	}
	var err error
	if a.change, err = a.Stores.LastChange(ctx, a.Key); err != nil {
		return relay.Range{}, err
	}
	// The sink was never owed what came before a change of destination or filter, or before a start at the latest point.
	began, _ := time.Parse(time.RFC3339Nano, a.Record.Notes[state.Began]) // The zero time stands for no note.
	for _, start := range []relay.Bound{{Position: a.change.Position}, {Time: a.change.At}, {Time: began}} {
		if start == (relay.Bound{}) {
			continue
		}
		if excerpt, err := a.Plan(ctx, start, checkpoint); !errors.Is(err, relay.ErrGap) {
			return excerpt, err
		}
	}
	return a.Plan(ctx, relay.Bound{Named: relay.Earliest}, checkpoint)
}

func (a *verifier) readParked(ctx context.Context) error {
	return a.withStore(a.Key, func(store relay.Store) error {
		var failure error
		list := func(after uint64) ([]relay.ParkedEvent, error) { return store.ListParked(ctx, after) }
		err := route.EachParked(list, func(_ relay.ParkedEvent, summary state.Summary) {
			failure = errors.Join(failure, a.ledger.Excuse(summary.ID))
		})
		return errors.Join(err, failure)
	})
}

// lane notes the destination as one to read. An event that can have none is given the zero lane.
func (a *verifier) lane(ctx context.Context, event *relay.Event) (relay.Lane, error) {
	if event.Fault != nil {
		return relay.Lane{}, nil //nolint:nilerr // The defect is the event's, and no failure of the audit.
	}
	lane, err := a.writer.Lane(ctx, event)
	if err == nil {
		a.destinations[lane.Destination] = relay.Coverage{}
	} else if relay.ResultOf(err).Outcome == relay.Rejected {
		return relay.Lane{}, nil
	}
	return lane, err
}

func (a *verifier) readOwed(ctx context.Context, excerpt *relay.Range, plan func() (relay.Range, error)) error {
	past, _ := a.archive() // Verify has checked it.
	var count int64
	err := a.readPlanned(ctx, excerpt, plan, func(batch relay.Batch) error {
		for _, event := range batch.Events {
			lane, err := a.lane(ctx, event)
			if _, sentBefore := slices.BinarySearchFunc(a.change.Settled, event.Mark, relay.Mark.Compare); err == nil && sentBefore {
				err = a.ledger.Allow(event)
			} else if err == nil {
				err = a.ledger.Owe(event, lane)
			}
			if err != nil {
				return err
			}
		}
		count += int64(len(batch.Events))
		a.show("reading the source", Progress{Fraction: past.Progress(batch.Position), Events: count})
		return nil
	})
	if fixed := a.writer.Features().Destination; fixed != "" {
		a.destinations[fixed] = relay.Coverage{}
	}
	return err
}

func (a *verifier) readSink(ctx context.Context) (err error) {
	var count int64
	for _, destination := range slices.Sorted(maps.Keys(a.destinations)) {
		a.destinations[destination], err = a.writer.Features().Reread(ctx, destination, func(receipt relay.Receipt) error {
			if count++; count%1000 == 0 {
				a.show("reading the sink", Progress{Events: count})
			}
			a.identified = a.identified || receipt.ID != ""
			return a.ledger.Receive(receipt)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// readLater reads what follows the checkpoint, and notes what the source has dropped meanwhile.
func (a *verifier) readLater(ctx context.Context, owed *relay.Range) error {
	from, latest := relay.Bound{Position: a.Record.Position}, relay.Bound{Named: relay.Latest}
	if from.Position == "" {
		from.Named = relay.AtCheckpoint
	}
	plan := func() (relay.Range, error) {
		later, err := a.Plan(ctx, from, latest)
		if errors.Is(err, relay.ErrGap) {
			return a.Plan(ctx, relay.Bound{Named: relay.Earliest}, latest)
		}
		return later, err
	}
	later, err := plan()
	if err == nil {
		err = a.readPlanned(ctx, &later, plan, a.allow)
	}
	if later.Gone.After(owed.Gone) {
		owed.Gone = later.Gone
	}
	return err
}

// readEarlier reads what precedes a change, with no filter, since the sink may have any of it from an earlier config.
func (a *verifier) readEarlier(ctx context.Context) error {
	if a.change.Position == "" {
		return nil
	}
	unfiltered := a.View
	unfiltered.Filter = route.Filter{}
	earlier, err := unfiltered.Plan(ctx, relay.Bound{Named: relay.Earliest}, relay.Bound{Position: a.change.Position})
	if errors.Is(err, relay.ErrGap) {
		return nil // The messages of such events count as older than the history.
	} else if err != nil {
		return err
	}
	return unfiltered.Read(ctx, earlier, Selection{}, a.allow)
}

func (a *verifier) allow(batch relay.Batch) (err error) {
	for _, event := range batch.Events {
		err = errors.Join(err, a.ledger.Allow(event))
	}
	return err
}

func (a *verifier) caveats(result Audit, excerpt relay.Range) []string {
	caveats := []string{}
	add := func(applies bool, format string, arguments ...any) {
		if applies {
			caveats = append(caveats, fmt.Sprintf(format, arguments...))
		}
	}
	add(result.Approximate, "The route reads the WAL, but its history was read from the outbox's rows, so an event whose row was deleted counts as extra.")
	add(a.change.Position != "", "The route's destination, filter or format changed at %s, so the events that it had sent before were not audited.", a.change.At.Format(time.RFC3339))
	add(len(a.destinations) == 0, "The history has no event by which to tell where the sink sends, so nothing was read back.")
	add(excerpt.Unordered, "The source promises no order between an outbox's items, so none was checked.")
	add(result.Older > 0, "Messages that are older than the history that was read, and were not audited: %d.", result.Older)
	add(result.Dropped > 0, "Events that the sink may have dropped by its own rules, and that were not audited: %d.", result.Dropped)
	for _, destination := range slices.Sorted(maps.Keys(a.destinations)) {
		thinned := a.destinations[destination].Compacted
		add(thinned != "" && len(caveats) < 20, "No event can be shown to be missing from %s: %s.", destination, thinned)
	}
	add(result.Missing > 0 && a.DeadLetter != nil, "An event that went to the dead-letter target counts as missing.")
	return caveats
}
