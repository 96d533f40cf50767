package route_test

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/routestats"
)

// world is a model source, sink and store for a route on a simulated clock.
// Its fields are guarded by the mutex; see with.
type world struct {
	// log may be nil.
	log slog.Handler

	t      *testing.T
	config route.Config

	mutex  sync.Mutex
	events []*relay.Event
	// committed is closed and replaced at each commit.
	committed chan struct{}
	read      int // the furthest that a reader has got
	// committedStubs are those of the last call of a reader's Commit.
	committedStubs []relay.ParkedStub
	// Each hook may be nil. They run without the mutex, so they may block or panic.
	onOpen, onNext, onConnect, onRenew func() error
	onEvent                            func(context.Context, *relay.Event) error

	sent   []string
	limits relay.CallLimits
	// oneDestination keeps an event's type from choosing its lane.
	oneDestination bool
	// onePartition puts all events of a type in one lane.
	onePartition bool
	// onCall, if it gives an error, fails a whole call with it.
	onCall          func(context.Context, []*relay.Event) error
	transactions    *modelTransactions
	calls, open     int
	mostOpen, opens int
	stored          relay.Checkpoint
	saves           int
	storeHangs      bool
	parked          map[uint64]relay.ParkedEvent
	notes           relay.Notes
	lease           relay.Lease
	expires         time.Time
}

func simulate(t *testing.T, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		test(newWorld(t, "p/s"))
	})
}

func newWorld(t *testing.T, name string) *world {
	w := &world{t: t, limits: relay.CallLimits{Events: 1, Bytes: 1 << 20}, parked: map[uint64]relay.ParkedEvent{}, notes: relay.Notes{}}
	w.committed = make(chan struct{})
	w.config = route.Config{
		Name: name, Key: name, Source: modelSource{w}, Sink: modelSink{w}, Store: modelStore{w}, Start: relay.Earliest, LeaseTTL: 3 * time.Second, OnReject: route.Park,
		Tuning: route.Tuning{
			InFlight: 4, Reserved: 1, Buffer: 1 << 20, Timeout: 10 * time.Second, Backoff: backoff.Policy{Base: 100 * time.Millisecond, Max: 30 * time.Second},
			Breaker: resilience.BreakerSettings{MinCalls: 10, FailurePercent: 90, OpenFor: 2 * time.Second}, MaxAttempts: 20,
			Parked: route.ParkedLimits{Events: 10_000_000, Bytes: 10 << 30, Aggregates: 250_000, DeferredBytes: 10 << 30, RetryEvery: 10 * time.Minute},
		},
	}
	return w
}

func newHost(holder string, calls int) *route.Host {
	return &route.Host{Holder: holder, Name: holder, Pool: resilience.NewPool(calls)}
}

func (w *world) with(change func()) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	change()
}

func (w *world) hook(hook *func() error) error {
	var run func() error
	if w.with(func() { run = *hook }); run == nil {
		return nil
	}
	return run()
}

// commit adds events named like "a1", whose letter is the aggregate.
func (w *world) commit(names ...string) {
	w.with(func() {
		for _, name := range names {
			w.events = append(w.events, &relay.Event{ID: name, AggregateID: name[:1], Time: time.Now(), Mark: relay.Mark{Minor: uint64(len(w.events))}})
		}
		w.wakeReaders()
	})
}

// wakeReaders follows a commit. The caller has the mutex.
func (w *world) wakeReaders() {
	close(w.committed)
	w.committed = make(chan struct{})
}

func (w *world) commitMany(count int) {
	for n := range count {
		w.commit(fmt.Sprintf("%c%d", 'a'+n%26, n))
	}
}

// pass lets simulated time go by, until everything is blocked again.
func pass(duration time.Duration) {
	time.Sleep(duration)
	synctest.Wait()
}

func (w *world) expectSent(want string) {
	w.t.Helper()
	var got []string
	if w.with(func() { got = slices.Sorted(slices.Values(w.sent)) }); strings.Join(got, " ") != want {
		w.t.Fatalf("sent %v, want [%s]", got, want)
	}
}

// instance is a running route.
type instance struct {
	*route.Route
	t        *testing.T
	registry *prometheus.Registry
	stop     func()
}

func (w *world) newInstance(holder string) *instance { return w.newInstanceOn(newHost(holder, 256)) }

func (w *world) newInstanceOn(host *route.Host) *instance {
	registry := prometheus.NewRegistry()
	return &instance{Route: route.New(w.config, host, slog.New(cmp.Or(w.log, slog.DiscardHandler)), registry), t: w.t, registry: registry}
}

func (w *world) start(holder string) *instance { return w.startOn(newHost(holder, 256)) }

func (w *world) startOn(host *route.Host) *instance {
	i := w.newInstanceOn(host)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { i.Run(ctx) })
	i.stop = func() {
		cancel()
		running.Wait()
	}
	w.t.Cleanup(i.stop)
	return i
}

// metric takes the value of its one label apart from "route", if it has one.
func (i *instance) metric(name string, label ...string) float64 {
	families, _ := i.registry.Gather()
	for _, family := range families {
		for _, sample := range family.GetMetric() {
			if family.GetName() == name && (label == nil || slices.ContainsFunc(sample.GetLabel(), func(pair *dto.LabelPair) bool { return pair.GetValue() == label[0] })) {
				return sample.GetGauge().GetValue() + sample.GetCounter().GetValue()
			}
		}
	}
	i.t.Fatalf("no metric %s", name)
	return 0
}

func (i *instance) expectState(want routestats.State, reason string) {
	i.t.Helper()
	if status := i.Status(); status.State != want || !strings.Contains(status.Reason, reason) || (i.metric("relay_halted") == 1) != (want == routestats.Halted) {
		i.t.Fatalf("status %+v, want %s with %q", status, want, reason)
	}
}

func index(position relay.Position) int {
	number, _ := strconv.Atoi(string(position))
	return number
}

// modelSource is the world as a source.
type modelSource struct{ *world }

func (w modelSource) Start(ctx context.Context, _ string, at relay.Point) (relay.Position, error) {
	if at == relay.Latest {
		return w.End(ctx)
	}
	return "0", nil
}

func (w modelSource) End(context.Context) (position relay.Position, _ error) {
	w.with(func() { position = relay.Position(strconv.Itoa(len(w.events))) })
	return position, nil
}

func (w modelSource) Store(string) relay.Store { return modelStore(w) }

func (modelSource) Features() relay.SourceFeatures { return relay.SourceFeatures{} }

func (w *world) Reached(at, end relay.Position) bool { return at != "" && index(at) >= index(end) }

func (w *world) Open(_ context.Context, options relay.ReadOptions) (relay.Reader, error) {
	w.with(func() { w.opens++ })
	return &modelReader{world: w, options: options, at: index(options.From), idleWait: 490 * time.Millisecond}, w.hook(&w.onOpen)
}

type modelReader struct {
	*world
	options relay.ReadOptions
	at      int
	// idleWait bounds waitForCommit.
	idleWait time.Duration
	caughtUp bool
}

func (r *modelReader) Next(ctx context.Context) (batch relay.Batch, _ error) {
	if r.options.Until != "" && r.at >= index(r.options.Until) {
		return batch, io.EOF
	}
	if r.caughtUp {
		r.waitForCommit(ctx)
	}
	if !backoff.Sleep(ctx, 10*time.Millisecond) {
		return batch, ctx.Err()
	}
	if err := r.hook(&r.onNext); err != nil {
		return batch, err
	}
	batch = r.page()
	r.caughtUp = batch.CaughtUp
	return batch, nil
}

// waitForCommit spares an idle reader its polling, which would be most of what a test costs.
func (r *modelReader) waitForCommit(ctx context.Context) {
	var idle bool
	var committed chan struct{}
	r.with(func() {
		idle = r.at == len(r.events)
		committed = r.committed
	})
	if idle {
		select {
		case <-committed:
		case <-time.After(r.idleWait):
		case <-ctx.Done():
		}
	}
}

func (r *modelReader) page() (batch relay.Batch) {
	r.with(func() {
		for bytes := 0; r.at < len(r.events) && bytes+r.events[r.at].Footprint() <= r.options.BatchBytes; r.at++ {
			batch.Events, bytes = append(batch.Events, r.events[r.at]), bytes+r.events[r.at].Footprint()
		}
		batch.Position, batch.CaughtUp, r.read = relay.Position(strconv.Itoa(r.at)), r.at == len(r.events), max(r.read, r.at)
	})
	return batch
}

func (*modelReader) Close() {}

func (r *modelReader) Commit(committed relay.Committed) {
	r.with(func() { r.committedStubs = committed.Parked })
}

func (*modelReader) Features() relay.ReaderFeatures { return relay.ReaderFeatures{} }
