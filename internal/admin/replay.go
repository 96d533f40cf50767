package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/access"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
)

const (
	// replayLifetime is how long an interrupted replay can be resumed.
	replayLifetime = 24 * time.Hour
	// yieldingRate is a replay's rate while the live route is behind.
	yieldingRate = 100
)

// ReplayResult is what one run of a replay did.
type ReplayResult struct {
	Route    string `json:"route"`
	Name     string `json:"name"`
	Events   int64  `json:"events"`
	Parked   int    `json:"parked"`
	Deferred int    `json:"deferred,omitempty"`
	// Resumed is set if an earlier run had begun the replay. Events does not count what that run sent.
	Resumed bool `json:"resumed"`
	// Approximate is set if the events were read from another place than the route reads.
	Approximate bool `json:"approximate"`
	// RouteHasRun is false if the replayed route has no checkpoint yet.
	RouteHasRun bool `json:"-"`
	// UsedStdout is set if the sink writes to the standard output.
	UsedStdout bool `json:"-"`
}

// Replay sends history again, as a route of its own beside the live one, and returns when all is sent.
// After an error, the same request goes on from where it was.
func (c *Client) Replay(ctx context.Context, request ReplayRequest) (ReplayResult, error) {
	ctx = access.AcceptReadOnly(ctx)
	p, err := c.prepareReplay(ctx, request)
	if err != nil {
		return ReplayResult{}, err
	}
	if p.resumed {
		err = p.resume(ctx)
	} else {
		err = p.begin(ctx)
	}
	if err != nil {
		return ReplayResult{}, err
	}
	result := ReplayResult{
		Route:       request.Route,
		Name:        p.pin.Name,
		Resumed:     p.resumed,
		Approximate: p.pin.Approximate,
		RouteHasRun: p.route.record.Position != "",
		UsedStdout:  p.into.sink.Features().Stdout,
	}
	if result.Events, err = p.send(ctx); err != nil {
		return result, p.withHint(err, result.Events)
	}
	if result.Parked, result.Deferred, err = p.route.countStored(ctx, p.pin.key); err != nil {
		return result, err
	}
	if result.Deferred > 0 {
		return result, fmt.Errorf("the rest was sent, but %d events are deferred and %d are parked; see `relay parked list %s@%s --deferred`\n"+
			"Remove the cause or skip them, and run the same command again", result.Deferred, result.Parked, request.Route, p.pin.Name)
	}
	if result.Parked > 0 {
		return result, fmt.Errorf("the rest was sent, but %d events were rejected or wait behind one that was; see `relay parked list %s@%s`\n"+
			"Remove the cause or skip them, and run the same command again", result.Parked, request.Route, p.pin.Name)
	}
	return result, p.route.removePin(ctx, p.pin)
}

func (p *replay) dropCommand() string {
	return "`relay checkpoint drop " + p.request.Route + " " + p.pin.Name + "`"
}

// withHint adds what the operator can do after send has failed.
func (p *replay) withHint(err error, sent int64) error {
	if _, hasHint := errors.AsType[pauseEndedError](err); hasHint {
		return err
	}
	if gap := p.source.gap.Load(); gap != nil {
		return fmt.Errorf("the replay cannot go on, after %d events in this run: %w\nRun %s, and begin another from a point that is left",
			sent, *gap, p.dropCommand())
	}
	return fmt.Errorf("%w\nRun the same command again to go on, or %s to give up", err, p.dropCommand())
}

// begin stores the replay's pin and its first checkpoint.
func (p *replay) begin(ctx context.Context) (err error) {
	if p.pin, err = p.route.newPin(p.pin.Name, replayLifetime); err != nil {
		return err
	}
	p.pin.Command = fmt.Sprintf("%.200s", p.request.command())
	p.pin.Approximate = p.span.Approximate
	p.pin.Pause = p.pause
	if err := p.route.notePin(ctx, p.pin); err != nil {
		return err
	}
	// The new scope keeps a broker from dropping the events as repeats.
	return p.route.setCheckpoint(ctx, p.pin.key, relay.Checkpoint{Position: p.span.Position, Generation: p.span.Generation, Scope: rand.Text()})
}

// resume waits for the lease of an earlier run that was killed. It fails if that run is still going.
func (p *replay) resume(ctx context.Context) error {
	isFree := func(record relay.RouteRecord) bool { return record.Holder == "" }
	record, err := p.route.pollRecord(ctx, p.pin.key, p.route.config.LeaseTTL+time.Second, isFree)
	if !isFree(record) {
		return fmt.Errorf("this replay is already being run by %s", record.Holder)
	}
	if err != nil {
		return err
	}
	p.route.log.Info("resuming the replay; to start afresh instead, first run "+p.dropCommand(), "begun", p.pin.Created.Format(time.RFC3339))
	return nil
}

// send drains the replay's route. Beside it, goroutines watch the live route, report progress, and watch a required pause.
func (p *replay) send(ctx context.Context) (sent int64, err error) {
	// The live route may have been resumed before the replay's pin was stored.
	if err := p.checkPauseHeld(ctx); err != nil {
		return 0, err
	}
	sender, err := p.newRoute(ctx)
	if err != nil {
		return 0, err
	}
	log := p.route.log
	watching, stopWatching := context.WithCancel(ctx)
	sending, stopSending := context.WithCancel(ctx)
	defer stopSending()
	var watchers sync.WaitGroup
	var yielding atomic.Bool
	var pauseErr error
	watchers.Go(func() {
		panics.Restart(watching, log, "watching the live route", func() { p.watchLiveRoute(watching, sender, &yielding) })
	})
	watchers.Go(func() {
		for backoff.Sleep(watching, pollEvery) {
			panics.Log(log, "showing progress", func() {
				p.request.Progress.report(Progress{Fraction: p.source.fractionDone(), Events: delivered(sender), Yielding: yielding.Load()})
			})
		}
	})
	if p.pin.Pause.isSet() {
		watchers.Go(func() {
			if pauseErr = panics.Catch(func() error { return p.watchPause(watching) }); pauseErr != nil {
				stopSending()
			}
		})
	}
	err = sender.Drain(sending)
	stopWatching()
	watchers.Wait()
	if err := cmp.Or(pauseErr, err); err != nil {
		return delivered(sender), err
	}
	return delivered(sender), p.checkPauseHeld(ctx)
}

func delivered(sender *route.Route) int64 { return int64(sender.Stats().Delivered) }

// newRoute builds the route that sends the replay.
func (p *replay) newRoute(ctx context.Context) (*route.Route, error) {
	sink := p.into.sink
	if p.into.liveKey != "" {
		live, err := p.route.loadRecord(ctx, p.into.liveKey)
		if err != nil {
			return nil, err
		}
		sink = route.WithNotes(sink, live.Notes)
	}
	p.source.replayID = p.pin.Name + "/" + p.pin.Created.Format(time.RFC3339Nano)
	settings := route.Config{
		Name:     p.request.Route + "@" + p.pin.Name,
		Key:      p.pin.key,
		Source:   p.source,
		Selects:  p.source.keeps,
		Sink:     sink,
		Store:    p.source.Store(p.pin.key),
		Start:    relay.Earliest,
		LeaseTTL: p.route.config.LeaseTTL,
		OnReject: route.Park,
		Tuning:   p.into.tuning,
	}
	host := route.NewHost(resilience.NewPool(route.MostInFlight))
	return route.New(settings, host, slog.New(warningsOnly{p.route.log.Handler()}), prometheus.NewRegistry()), nil
}

// watchLiveRoute slows the replay while the live route to the same sink is behind. It also postpones the replay's expiry.
func (p *replay) watchLiveRoute(ctx context.Context, sender *route.Route, yielding *atomic.Bool) {
	liveStore := p.source.Store(p.into.liveKey)
	defer liveStore.Close()
	pin := p.pin
	for {
		pin = p.postponeExpiry(ctx, pin)
		if p.into.liveKey != "" {
			live, err := liveStore.Load(ctx)
			behind := err == nil && isBehind(live)
			if yielding.Swap(behind) != behind {
				sender.Tune(replayTuning(p.into.tuning, behind))
			}
		}
		if !backoff.Sleep(ctx, time.Second/2) {
			return
		}
	}
}

// postponeExpiry rewrites the pin's note once a minute, and returns the pin as it is stored.
func (p *replay) postponeExpiry(ctx context.Context, pin Pin) Pin {
	if time.Until(pin.Expires) >= replayLifetime-time.Minute {
		return pin
	}
	postponed := pin
	postponed.Expires = time.Now().UTC().Add(replayLifetime)
	if p.route.notePin(ctx, postponed) != nil {
		return pin
	}
	return postponed
}

func isBehind(live relay.RouteRecord) bool {
	report := route.ReportIn(live.Notes)
	return report.Behind && report.State == routestats.Running && report.Holder == live.Holder && !isPaused(live)
}

func replayTuning(tuning route.Tuning, yielding bool) route.Tuning {
	if yielding {
		tuning.InFlight = 1
		tuning.Rate = min(cmp.Or(tuning.Rate, yieldingRate), yieldingRate)
	}
	return tuning
}

// warningsOnly keeps a route's ordinary messages from breaking up a progress bar, unless debug messages are wanted.
type warningsOnly struct{ slog.Handler }

func (w warningsOnly) Enabled(ctx context.Context, level slog.Level) bool {
	return (level >= slog.LevelWarn || w.Handler.Enabled(ctx, slog.LevelDebug)) && w.Handler.Enabled(ctx, level)
}

func (w warningsOnly) WithAttrs(attributes []slog.Attr) slog.Handler {
	return warningsOnly{w.Handler.WithAttrs(attributes)}
}
