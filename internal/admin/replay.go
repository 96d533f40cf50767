package admin

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
)

const (
	// replayLife is how long an interrupted replay can be resumed.
	replayLife = 24 * time.Hour
	// yieldingRate is a replay's while the live route is behind.
	yieldingRate = 100
)

// Replay is a request to send history again.
type Replay struct {
	// Flags spell the request out. StoredFlags are the same, but name a renamed sink by its key.
	// An unfinished replay of the route with the same StoredFlags is resumed.
	Flags, StoredFlags string
	// Find is called only for a new replay.
	Find func() (relay.Range, error)
	Only Selection
	// To is the point at which the replay ends, as it was typed. ByEventType is set if the request chooses event types.
	To          string
	ByEventType bool
	// Others are the config's other routes.
	Others []OtherRoute
	Sink   relay.Sink
	// Source is the one that the Sink is written for. The View must be made with it.
	Source relay.Source
	route.Tuning
	// Beside is the key of the live route that sends to the same sink, if one does.
	Beside string
	// Show is called several times a second.
	Show func(Progress)
}

// Progress is how far a replay or a count has got.
type Progress struct {
	Fraction float64
	Events   int64
	// Yielding is set while the live route is behind.
	Yielding bool
}

// Outcome is what one run of a replay did.
type Outcome struct {
	Name        string `json:"name"`
	Events      int64  `json:"events"`
	Parked      int    `json:"parked"`
	Resumed     bool   `json:"resumed"`
	Approximate bool   `json:"approximate"`
}

// Replay runs one to its end, as a route of its own. After an error, the same request goes on from where it was.
func (v View) Replay(ctx context.Context, request Replay) (outcome Outcome, err error) {
	source, err := v.newRerun(request)
	if err != nil {
		return outcome, err
	}
	request.Find = sync.OnceValues(request.Find)
	pause, err := v.checkCompaction(ctx, request)
	if err != nil {
		return outcome, err
	}
	kept, resumed := v.unfinished(request)
	if outcome.Name, outcome.Resumed = v.replayName(request), resumed; resumed {
		err = v.awaitTurn(ctx, kept)
	} else {
		kept, err = v.begin(ctx, outcome.Name, request, pause)
	}
	if err != nil {
		return outcome, err
	}
	if outcome.Approximate = kept.Approximate; outcome.Resumed {
		v.Log.Info("resuming the replay; to start afresh instead, first run `relay checkpoint drop "+v.Name+" "+kept.Name+"`", "begun", kept.Created.Format(time.RFC3339))
	}
	source.mark = kept.Name + "/" + kept.Created.Format(time.RFC3339Nano)
	if outcome.Events, err = v.run(ctx, kept, source, request); err != nil {
		if isPauseError(err) {
			return outcome, err
		}
		if gap := source.gap.Load(); gap != nil {
			return outcome, fmt.Errorf("the replay cannot go on, after %d events in this run: %w\nRun `relay checkpoint drop %s %s`, and begin another from a point that is left",
				outcome.Events, *gap, v.Name, kept.Name)
		}
		return outcome, fmt.Errorf("%w\nRun the same command again to go on, or `relay checkpoint drop %s %s` to give up", err, v.Name, kept.Name)
	}
	if outcome.Parked, err = v.countParked(ctx, kept.Holder); err == nil && outcome.Parked > 0 {
		err = fmt.Errorf("the rest was sent, but %d events were rejected or wait behind one that was; see `relay parked list %s`\n"+
			"Remove the cause or skip them, and run the same command again", outcome.Parked, v.Name+"@"+kept.Name)
	}
	if err != nil {
		return outcome, err
	}
	return outcome, v.remove(ctx, kept)
}

func replayCommand(route, flags string) string { return "relay replay " + route + " " + flags }

// replayName depends on the route's key, so a replay can be resumed after a rename.
func (t Timeline) replayName(request Replay) string {
	return fmt.Sprintf("%s%.4x", replayPrefix, sha256.Sum256([]byte(replayCommand(t.Key, request.StoredFlags))))
}

// withName returns a replay's stored command with the route's present name.
func (t Timeline) withName(command string) string {
	if words := strings.SplitN(command, " ", 4); len(words) == 4 {
		return replayCommand(t.Name, words[3])
	}
	return command
}

// unfinished finds an earlier run of the same request.
func (v View) unfinished(request Replay) (Kept, bool) {
	kept, found := v.find(v.replayName(request))
	return kept, found && kept.Position != ""
}

func (v View) begin(ctx context.Context, name string, request Replay, pause Pause) (Kept, error) {
	kept, err := v.newKept(name, replayLife)
	if err != nil {
		return kept, err
	}
	excerpt, err := request.Find()
	if err != nil {
		return kept, err
	}
	kept.Command, kept.Approximate, kept.Position = fmt.Sprintf("%.200s", replayCommand(v.Name, request.Flags)), excerpt.Approximate, excerpt.Position
	kept.Pause = pause
	if err := v.note(ctx, kept); err != nil {
		return kept, err
	}
	// The new scope keeps a broker from dropping the events as repeats.
	checkpoint := relay.Checkpoint{Generation: excerpt.Generation, Scope: rand.Text()}
	checkpoint.Position = excerpt.Position
	return kept, v.withStore(kept.Holder, func(store relay.Store) error { return store.Reset(ctx, checkpoint) })
}

// awaitTurn outwaits a process that was killed, but not one that is running.
func (t Timeline) awaitTurn(ctx context.Context, kept Kept) error {
	for deadline := time.Now().Add(t.LeaseTTL + time.Second); kept.Runner != ""; {
		if time.Now().After(deadline) || !backoff.Sleep(ctx, 100*time.Millisecond) {
			return fmt.Errorf("this replay is already being run by %s", kept.Runner)
		}
		record, err := t.load(ctx, kept.Holder)
		if kept.Runner = record.Holder; err != nil {
			return err
		}
	}
	return nil
}

func (t Timeline) run(ctx context.Context, kept Kept, source *rerun, request Replay) (sent int64, err error) {
	// The route may have been resumed before the replay's note was stored.
	if err := t.checkPauseHeld(ctx, kept); err != nil {
		return 0, err
	}
	if request.Beside != "" {
		live, err := t.load(ctx, request.Beside)
		if err != nil {
			return 0, err
		}
		request.Sink = route.WithNotes(request.Sink, live.Notes)
	}
	settings := route.Config{
		Name: t.Name + "@" + kept.Name, Key: kept.Holder, Source: source, Selects: source.only.keeps, Sink: request.Sink, Store: t.Stores(kept.Holder), Start: relay.Earliest,
		LeaseTTL: t.LeaseTTL, OnReject: route.Park, Tuning: request.Tuning,
	}
	r := route.New(settings, route.NewHost(resilience.NewPool(route.MostInFlight)), slog.New(warningsOnly{t.Log.Handler()}), prometheus.NewRegistry())
	watching, stop := context.WithCancel(ctx)
	var watchers sync.WaitGroup
	watchers.Go(func() {
		panics.Restart(watching, t.Log, "watching the live route", func() { t.tend(watching, kept, request, r, source) })
	})
	watchers.Go(func() {
		for backoff.Sleep(watching, 100*time.Millisecond) {
			panics.Log(t.Log, "showing progress", func() { request.Show(source.progress(int64(r.Stats().Delivered))) })
		}
	})
	sending, stopSending := context.WithCancel(ctx)
	defer stopSending()
	var pauseErr error
	if kept.Pause != (Pause{}) {
		watchers.Go(func() {
			if pauseErr = panics.Catch(func() error { return t.watchPause(watching, kept) }); pauseErr != nil {
				stopSending()
			}
		})
	}
	err = r.Drain(sending)
	stop()
	watchers.Wait()
	if err = cmp.Or(pauseErr, err); err == nil {
		err = t.checkPauseHeld(ctx, kept)
	}
	return int64(r.Stats().Delivered), err
}

// tend puts off a replay's expiry, and has it make way while the live route is behind.
func (t Timeline) tend(ctx context.Context, kept Kept, request Replay, r *route.Route, source *rerun) {
	live := t.Stores(request.Beside)
	defer live.Close()
	for more := true; more; more = backoff.Sleep(ctx, time.Second/2) {
		if later := kept; time.Until(kept.Expires) < replayLife-time.Minute {
			if later.Expires = time.Now().UTC().Add(replayLife); t.note(ctx, later) == nil {
				kept = later
			}
		}
		if request.Beside == "" {
			continue
		}
		record, err := live.Load(ctx)
		report, tuning := route.ReportIn(record.Notes), request.Tuning
		yield := err == nil && report.Behind && report.State == routestats.Running && report.Holder == record.Holder && record.Notes[state.Breaker] != state.Paused
		if yield {
			if tuning.InFlight, tuning.Reserved = 1, 1; tuning.Rate == 0 || tuning.Rate > yieldingRate {
				tuning.Rate = yieldingRate
			}
		}
		if source.yielding.Swap(yield) != yield {
			r.Tune(tuning)
		}
	}
}

// warningsOnly keeps a route's ordinary messages from breaking up the progress bar.
type warningsOnly struct{ slog.Handler }

func (w warningsOnly) Enabled(ctx context.Context, level slog.Level) bool {
	return (level >= slog.LevelWarn || w.Handler.Enabled(ctx, slog.LevelDebug)) && w.Handler.Enabled(ctx, level)
}

func (w warningsOnly) WithAttrs(attributes []slog.Attr) slog.Handler {
	return warningsOnly{w.Handler.WithAttrs(attributes)}
}

var errDropped = relay.Misconfigured.Wrap(errors.New("the replay was dropped"))
