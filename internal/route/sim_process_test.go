package route_test

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"log/slog"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/route"
)

var (
	errCrashed  = errors.New("the process is dead")
	errNoAnswer = errors.New("no answer")
)

// hop is the longest that a healthy network takes, each way.
const hop = 10 * time.Millisecond

type peer string

const (
	sourcePeer peer = "source"
	sinkPeer   peer = "sink"
	storePeer  peer = "store"
)

// blockage keeps a peer from one slot's process, or with a slot of -1 from both.
type blockage struct {
	peer   peer
	slot   int
	silent bool
	until  time.Time
}

// process is one life of an instance. Goroutines cannot be killed or frozen, so
// it is cut off instead: nothing leaves a dead one, and nothing leaves or reaches a frozen one.
type process struct {
	sim  *sim
	slot int
	name string
	stop func()

	route *route.Route
	// epoch is that of the last lease that the process was granted.
	epoch          int64
	dead           bool
	started, thaws time.Time
}

// keepRunning starts a process in a slot whenever the last has ended.
func (s *sim) keepRunning(slot int) {
	for life := 1; ; life++ {
		ctx, stop := context.WithCancel(context.Background())
		p := &process{sim: s, slot: slot, name: fmt.Sprintf("%c%d", 'A'+slot, life), stop: stop}
		var over bool
		if s.locked(func() { s.processes[slot], over = p, s.over }); over {
			stop()
			return
		}
		ended := make(chan struct{})
		s.background.Go(func() {
			defer close(ended)
			if backoff.Sleep(ctx, upTo(s.dice(p.name), time.Second)) {
				s.locked(func() { p.route, p.started = p.newRoute(), time.Now() })
				p.route.Run(ctx)
			}
		})
		<-ctx.Done()
		var dead bool
		if s.locked(func() { dead = p.dead }); !dead {
			<-ended
		}
	}
}

func (p *process) newRoute() *route.Route {
	s := p.sim
	config := s.config
	config.Source, config.Sink, config.Store = simSource{modelSource{s.world}, p}, simSink{s.world, p}, &simStore{modelStore: modelStore{s.world}, p: p}
	if config.OnReject == route.DeadLetter {
		config.DeadLetter = &route.Target{Name: "target", Sink: simSink{s.target, p}, Tuning: config.Tuning}
	}
	return route.New(config, newHost(p.name, 256), slog.New(simLog{p}), nil)
}

// dice depend on the seed, the time and what they are for, and so not on which goroutine gets there first.
func (s *sim) dice(purpose ...string) *rand.Rand {
	hash := fnv.New64a()
	for _, part := range purpose {
		hash.Write([]byte(part))
	}
	return rand.New(rand.NewPCG(s.seed<<40^uint64(time.Since(s.began)), hash.Sum64()))
}

// step is where a process may crash or freeze: before each request, and before it sees each reply.
func (p *process) step(random *rand.Rand, when, request string) error {
	s := p.sim
	s.turn.Lock()
	defer s.turn.Unlock()
	// Steps are many, so most are spared. Those around a commit are the ones that exactly once hangs on.
	if (request == "commit" || random.IntN(4) == 0) && !p.dead && !time.Now().Before(p.thaws) {
		if s.strikes(random, crash) {
			p.dead = true
			p.stop()
			s.note(p.name, "crashes %s %s", when, request)
		} else if s.strikes(random, freeze) {
			length := upTo(random, 3*s.config.LeaseTTL)
			p.thaws = time.Now().Add(length)
			s.note(p.name, "freezes for %s %s %s", length, when, request)
		}
	}
	for time.Now().Before(p.thaws) {
		wait := time.Until(p.thaws) + upTo(random, time.Millisecond)
		s.turn.Unlock()
		time.Sleep(wait)
		s.turn.Lock()
	}
	if p.dead {
		return errCrashed
	}
	return nil
}

// mishap draws what goes wrong with a request, if anything does.
func (p *process) mishap(random *rand.Rand, to peer) fault {
	for _, b := range p.sim.outages {
		if b.peer == to && (b.slot < 0 || b.slot == p.slot) && time.Now().Before(b.until) {
			if b.silent {
				return lostRequest
			}
			return refusal
		}
	}
	if random.IntN(2) == 0 {
		for _, f := range [...]fault{refusal, lostRequest, lostReply, slowRequest, lateRequest} {
			if p.sim.strikes(random, f) {
				return f
			}
		}
	}
	return ""
}

// exchange sends a request over a network that has faults. The peer's part, serve, runs
// with the turn, at most once, and perhaps long after the caller has given up or died.
func exchange[Reply any](ctx context.Context, p *process, to peer, request string, serve func() (Reply, error)) (none Reply, _ error) {
	s, random := p.sim, p.sim.dice(p.name, request)
	if err := ctx.Err(); err != nil {
		return none, err
	}
	if err := p.step(random, "before", request); err != nil {
		return none, err
	}
	var mishap fault
	s.locked(func() {
		if mishap = p.mishap(random, to); mishap != "" {
			s.note(p.name, "%s is among the %s", request, mishap)
		}
	})
	var reply Reply
	var err error
	// Most requests take the first way, which needs no goroutine.
	if mishap == "" {
		time.Sleep(1 + upTo(random, hop))
		s.locked(func() { reply, err = serve() })
		time.Sleep(1 + upTo(random, hop))
	} else {
		reply, err = suffer(ctx, s, random, mishap, serve)
	}
	if crashed := p.step(random, "after", request); crashed != nil {
		return none, crashed
	}
	return reply, err
}

// suffer carries a request that has a mishap.
func suffer[Reply any](ctx context.Context, s *sim, random *rand.Rand, mishap fault, serve func() (Reply, error)) (none Reply, _ error) {
	there, back := 1+upTo(random, hop), 1+upTo(random, hop)
	if mishap == slowRequest || mishap == lateRequest {
		there = upTo(random, oneOf(random, 300*time.Millisecond, 8*time.Second))
	}
	wait := there + back
	_, hasDeadline := ctx.Deadline()
	switch {
	case mishap == lateRequest:
		wait = min(back, there/2)
	case mishap == lostRequest, mishap == lostReply && random.IntN(2) == 0:
		// An adapter that is given no deadline bounds its own wait.
		if wait = 5*time.Second + back; hasDeadline {
			wait = time.Hour
		}
	}
	var reply Reply
	var err error
	if mishap != refusal && mishap != lostRequest {
		s.background.Go(func() {
			time.Sleep(there)
			s.locked(func() { reply, err = serve() })
		})
	}
	if !backoff.Sleep(ctx, wait) {
		return none, ctx.Err()
	}
	if mishap != slowRequest {
		return none, errNoAnswer
	}
	s.turn.Lock()
	defer s.turn.Unlock()
	return reply, err
}

// send is exchange for a request whose reply says nothing more.
func send(ctx context.Context, p *process, to peer, request string, serve func() error) error {
	_, err := exchange(ctx, p, to, request, func() (struct{}, error) { return struct{}{}, serve() })
	return err
}

// simLog puts a route's log into the trace.
type simLog struct{ p *process }

func (simLog) Enabled(context.Context, slog.Level) bool { return true }
func (l simLog) WithAttrs([]slog.Attr) slog.Handler     { return l }
func (l simLog) WithGroup(string) slog.Handler          { return l }

func (l simLog) Handle(_ context.Context, record slog.Record) error {
	s := l.p.sim
	s.turn.Lock()
	defer s.turn.Unlock()
	var attributes []slog.Attr
	for attribute := range record.Attrs {
		switch attributes = append(attributes, attribute); {
		// A route survives a panic, which would hide it.
		case attribute.Key == "reason" && strings.Contains(attribute.Value.String(), "panic:"):
			s.fail("%s", attribute.Value)
		case attribute.Key == "to" && attribute.Value.String() == string(resilience.Open):
			s.counts["breakers opened"]++
		}
	}
	if strings.HasPrefix(record.Message, "halted") {
		s.counts["halts"]++
	}
	if !l.p.dead {
		s.note(l.p.name, "logs: %s %v", record.Message, attributes)
	}
	return nil
}
