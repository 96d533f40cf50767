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
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/audit"
	"github.com/relay/relay/internal/droplog"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

const (
	// maxPlans bounds readReplanning. Each new plan reads from another place than the one that has just moved.
	maxPlans   = 4
	maxCaveats = 20
)

// Audit is the result of reading a sink back.
type Audit struct {
	Route string `json:"route"`
	audit.Verdict
	// Approximate is set if the history was read from another place than the route reads.
	Approximate bool `json:"approximate"`
	// Caveats say what could not be audited, and why.
	Caveats []string `json:"caveats"`
}

// Verify reads the route's sink back, and compares it with the source's history from a point up to the checkpoint.
// The empty point is as far back as history reaches. Verify consumes nothing, and is safe beside a running route.
// An error means that there could be no audit.
func (c *Client) Verify(ctx context.Context, routeName, from string, progress ProgressFunc) (Audit, error) {
	ctx = access.AcceptReadOnly(ctx)
	r, err := c.loadRoute(ctx, routeName)
	if err != nil {
		return Audit{}, err
	}
	v := &verifier{route: r, progress: progress, destinations: map[string]relay.Coverage{}}
	if from != "" {
		if v.from, err = r.parsePoint("--from", from); err != nil {
			return Audit{}, err
		}
	}
	result, err := v.verify(ctx)
	if err != nil {
		// Not wrapped: a history that does not reach back is no gap in the route.
		return Audit{}, fmt.Errorf("cannot audit %s: %v", routeName, err) //nolint:errorlint // See above.
	}
	return result, nil
}

// verifier is one audit in progress.
type verifier struct {
	route    *storedRoute
	from     relay.Bound
	progress ProgressFunc

	history relay.History
	writer  relay.Writer
	ledger  *audit.Ledger
	// expected has the events that the sink should have.
	expected relay.Range
	// change is the route's last change of destination, filter or format, if the audit begins there.
	change       identity.Change
	destinations map[string]relay.Coverage
	// sawID is set once a message has carried an event's id.
	sawID bool
	// records says which records of unsent events are absent.
	records recordReach
}

func (v *verifier) verify(ctx context.Context) (_ Audit, err error) {
	r := v.route
	if v.history, err = r.history(); err != nil {
		return Audit{}, err
	}
	sink := r.config.Sink
	if passive := sink.Features().Passive; passive != nil {
		sink = passive()
	}
	// No route has the empty scope, so this fences no running writer.
	v.writer, err = route.Connect(ctx, r.config.Name, route.WithNotes(sink, r.record.Notes), &r.config.Tuning, "", func(_, _ string) {})
	if err != nil {
		return Audit{}, err
	}
	defer v.writer.Close()
	if v.writer.Features().Reread == nil {
		return Audit{}, errors.New("its sink cannot be read back without consuming its messages; Kafka, Kinesis and NATS can")
	}
	if v.ledger, err = audit.NewLedger(); err != nil {
		return Audit{}, fmt.Errorf("%w; set TMPDIR to a folder with room", err)
	}
	defer v.ledger.Close()
	if v.expected, err = v.planExpected(ctx); err != nil {
		return Audit{}, err
	}
	// This order is safe beside a running route: an event that is released
	// meanwhile is still counted as parked, and one that is sent meanwhile is still known.
	reads := []func(context.Context) error{v.readParked, v.readRecords, v.readBeforeChange, v.readExpected, v.readSink, v.readAfterCheckpoint}
	for _, read := range reads {
		if err := read(ctx); err != nil {
			return Audit{}, err
		}
	}
	return v.compare(ctx)
}

func (v *verifier) planExpected(ctx context.Context) (relay.Range, error) {
	span, err := v.planToCheckpoint(ctx)
	if err == nil && span.Overlong {
		err = errors.New("the WAL cannot tell which of the outbox's rows the route has passed; try again once `relay status` shows it caught up")
	}
	return span, err
}

func (v *verifier) planToCheckpoint(ctx context.Context) (_ relay.Range, err error) {
	r := v.route
	if v.from != (relay.Bound{}) {
		return r.planRange(ctx, v.from, atCheckpoint)
	}
	if v.change, err = r.stores().LastChange(ctx, r.config.Key); err != nil {
		return relay.Range{}, err
	}
	// The sink need not have what came before a change of destination or filter, or before a start at the latest point.
	for _, start := range []relay.Bound{{Position: v.change.Position}, {Time: v.change.At}, {Time: r.began()}} {
		if start == (relay.Bound{}) {
			continue
		}
		if span, err := r.planRange(ctx, start, atCheckpoint); !errors.Is(err, relay.ErrGap) {
			return span, err
		}
	}
	return r.planRange(ctx, earliest, atCheckpoint)
}

// readReplanning reads a range, and plans it again if it has a gap before its first event. A running route moves its slot,
// and retention prunes, between the planning and the reading. Only a gap that planning finds is a true one.
func (v *verifier) readReplanning(
	ctx context.Context, span *relay.Range, plan func(context.Context) (relay.Range, error), visit func(relay.Batch) error,
) error {
	for plans := 1; ; plans++ {
		begun := false
		err := v.route.readRange(ctx, *span, func(batch relay.Batch) error {
			begun = begun || len(batch.Events) > 0
			return visit(batch)
		})
		if begun || plans == maxPlans || !errors.Is(err, relay.ErrGap) {
			return err
		}
		if *span, err = plan(ctx); err != nil {
			return err
		}
	}
}

func (v *verifier) readParked(ctx context.Context) error {
	var ledgerErr error
	deferrals := state.Deferrals{}
	err := v.route.withConfig(func(settings route.Config) error {
		return eachParked(ctx, settings.Store, func(_ relay.ParkedEvent, summary state.Summary) {
			why := audit.Parked
			if deferrals.Deferred(summary) {
				why = audit.Deferred
			}
			ledgerErr = cmp.Or(ledgerErr, v.ledger.AddUnsent(summary.ID, why))
		})
	})
	return errors.Join(err, ledgerErr)
}

// readRecords takes an unconfirmed skip too. It counts only for an event that is neither parked nor in the sink.
func (v *verifier) readRecords(ctx context.Context) (err error) {
	reasons := map[droplog.Kind]audit.Unsent{droplog.Skipped: audit.Skipped, droplog.Expired: audit.Expired, droplog.DeadLettered: audit.DeadLettered}
	v.records, err = v.route.readRecords(ctx, func(record droplog.Record) error {
		if why, known := reasons[record.Kind]; known {
			return v.ledger.AddUnsent(record.ID, why)
		}
		return nil
	})
	return err
}

// readBeforeChange reads with no filter, since the sink may have any of those events from an earlier config.
func (v *verifier) readBeforeChange(ctx context.Context) error {
	if v.change.Position == "" {
		return nil
	}
	unfiltered := *v.route
	unfiltered.config.Filter = route.Filter{}
	span, err := unfiltered.planRange(ctx, earliest, relay.Bound{Position: v.change.Position})
	if errors.Is(err, relay.ErrGap) {
		return nil // The messages of such events count as older than the history.
	}
	if err != nil {
		return err
	}
	return unfiltered.readRange(ctx, span, v.addOptional)
}

func (v *verifier) readExpected(ctx context.Context) error {
	if fixed := v.writer.Features().Destination; fixed != "" {
		v.destinations[fixed] = relay.Coverage{}
	}
	var count int64
	return v.readReplanning(ctx, &v.expected, v.planExpected, func(batch relay.Batch) error {
		for _, event := range batch.Events {
			if err := v.addExpected(ctx, event); err != nil {
				return err
			}
		}
		count += int64(len(batch.Events))
		v.progress.report(Progress{Stage: "reading the source", Fraction: v.history.Progress(batch.Position), Events: count})
		return nil
	})
}

// addExpected also notes the event's destination as one to read. A stub or a rejected event has the zero lane.
func (v *verifier) addExpected(ctx context.Context, event *relay.Event) error {
	var lane relay.Lane
	if event.Fault == nil {
		found, err := v.writer.Lane(ctx, event)
		if err == nil {
			lane = found
			v.destinations[lane.Destination] = relay.Coverage{}
		} else if relay.ResultOf(err).Outcome != relay.Rejected {
			return err
		}
	}
	if isSettled(event, v.change.Settled) {
		return v.ledger.AddOptional(event) // It was sent before the change.
	}
	return v.ledger.AddExpected(event, lane)
}

func (v *verifier) addOptional(batch relay.Batch) error {
	for _, event := range batch.Events {
		if err := v.ledger.AddOptional(event); err != nil {
			return err
		}
	}
	return nil
}

func (v *verifier) readSink(ctx context.Context) error {
	var count int64
	for _, destination := range slices.Sorted(maps.Keys(v.destinations)) {
		coverage, err := v.writer.Features().Reread(ctx, destination, func(receipt relay.Receipt) error {
			count++
			if count%1000 == 0 {
				v.progress.report(Progress{Stage: "reading the sink", Events: count})
			}
			v.sawID = v.sawID || receipt.ID != ""
			return v.ledger.AddMessage(receipt)
		})
		if err != nil {
			return err
		}
		v.destinations[destination] = coverage
	}
	return nil
}

// readAfterCheckpoint reads what the route may have sent since it was loaded, and notes what the source has dropped meanwhile.
func (v *verifier) readAfterCheckpoint(ctx context.Context) error {
	span, err := v.planAfterCheckpoint(ctx)
	if err != nil {
		return err
	}
	err = v.readReplanning(ctx, &span, v.planAfterCheckpoint, v.addOptional)
	if span.Gone.After(v.expected.Gone) {
		v.expected.Gone = span.Gone
	}
	return err
}

func (v *verifier) planAfterCheckpoint(ctx context.Context) (relay.Range, error) {
	from := relay.Bound{Position: v.route.record.Position}
	if from.Position == "" {
		from = atCheckpoint
	}
	span, err := v.route.planRange(ctx, from, latest)
	if errors.Is(err, relay.ErrGap) {
		return v.route.planRange(ctx, earliest, latest)
	}
	return span, err
}

func (v *verifier) compare(ctx context.Context) (Audit, error) {
	v.progress.report(Progress{Stage: "comparing"})
	limits := audit.Limits{Omissions: v.expected.Omissions, Unordered: v.expected.Unordered, Coverage: v.destinations}
	verdict, err := v.ledger.Compare(ctx, limits)
	switch {
	case err != nil:
		return Audit{}, err
	case verdict.Messages > 0 && !v.sawID:
		return Audit{}, errors.New("none of its messages carries an event's id, which the format must for an audit")
	case verdict.Expected == 0 && verdict.Older > 0:
		return Audit{}, errors.New("the source has kept none of the events that the sink holds")
	}
	return Audit{Route: v.route.config.Name, Verdict: verdict, Approximate: v.expected.Approximate, Caveats: v.caveats(verdict)}, nil
}

func (v *verifier) caveats(verdict audit.Verdict) []string {
	caveats := []string{}
	addIf := func(applies bool, format string, arguments ...any) {
		if applies {
			caveats = append(caveats, fmt.Sprintf(format, arguments...))
		}
	}
	addIf(v.expected.Approximate,
		"The route reads the WAL, but its history was read from the outbox's rows, so an event whose row was deleted counts as extra.")
	addIf(v.change.Position != "",
		"The route's destination, filter or format changed at %s, so the events that it had sent before were not audited.",
		v.change.At.Format(time.RFC3339))
	addIf(len(v.destinations) == 0, "The history has no event by which to tell where the sink sends, so nothing was read back.")
	addIf(v.expected.Unordered, "The source promises no order between an outbox's items, so none was checked.")
	addIf(verdict.Older > 0, "Messages that are older than the history that was read, and were not audited: %d.", verdict.Older)
	addIf(verdict.Dropped > 0, "Events that the sink may have dropped by its own rules, and that were not audited: %d.", verdict.Dropped)
	for _, destination := range slices.Sorted(maps.Keys(v.destinations)) {
		reason := v.destinations[destination].Compacted
		addIf(reason != "" && len(caveats) < maxCaveats, "No event can be shown to be missing from %s: %s.", destination, reason)
	}
	for _, limit := range v.records.limits() {
		addIf(verdict.Missing > 0, "An event that was skipped, dead-lettered or expired may count as missing, since %s.", limit.text)
	}
	return caveats
}
