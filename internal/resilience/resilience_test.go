package resilience_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/internal/resilience"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func at(seconds float64) time.Time { return start.Add(time.Duration(seconds * float64(time.Second))) }

type breaker struct {
	resilience.Breaker
	moves []string
}

func newBreaker() *breaker {
	b := &breaker{}
	b.Settings = resilience.BreakerSettings{MinCalls: 4, FailurePercent: 75, OpenFor: 5 * time.Second}
	b.Changed = func(to resilience.BreakerState) { b.moves = append(b.moves, string(to)) }
	return b
}

// play makes a call for each letter: h is healthy, s sick and n says nothing.
func (b *breaker) play(now time.Time, calls string) {
	for _, call := range calls {
		b.End(now, b.Begin(), map[rune]resilience.Verdict{'h': resilience.Healthy, 's': resilience.Unhealthy}[call])
	}
}

func TestBreakerJudgesOnlyEnoughOfTheLatestCalls(t *testing.T) {
	for calls, want := range map[string]resilience.BreakerState{
		"sss": resilience.Closed, "sssnnn": resilience.Closed, "ssss": resilience.Open, "hsss": resilience.Open, "shshshshshsh": resilience.Closed,
		strings.Repeat("h", 1000) + "sssss": resilience.Closed, strings.Repeat("h", 1000) + "ssssss": resilience.Open,
	} {
		b := newBreaker()
		if b.play(start, calls); b.State() != want {
			t.Errorf("after …%s it is %s", calls[max(0, len(calls)-12):], b.State())
		}
	}
	b := newBreaker()
	b.play(start, "sss")
	if b.play(at(3600), "s"); b.State() != resilience.Closed {
		t.Error("failures of an hour ago counted")
	}
}

func TestBreakerHasOneProbeAndIgnoresCallsAlreadyOut(t *testing.T) {
	b := newBreaker()
	early, late := b.Begin(), b.Begin()
	b.play(start, "ssss")
	b.End(at(4), early, resilience.Unhealthy)
	if allowed, until := b.Allows(at(4.9)); allowed || until != at(5) {
		t.Fatalf("allowed %v, until %s", allowed, until)
	}
	probe := b.Begin()
	b.End(at(5), late, resilience.Healthy)
	if allowed, _ := b.Allows(at(100)); allowed {
		t.Fatal("a second probe")
	}
	b.End(at(6), probe, resilience.Unhealthy)
	if allowed, _ := b.Allows(at(11)); !allowed {
		t.Fatal("no probe after the open time")
	}
	if b.play(at(11), "hsss"); fmt.Sprint(b.moves) != "[open half_open open half_open closed]" {
		t.Error(b.moves)
	}
}

func TestEmptyBudgetAllowsOneRetryASecondUntilSuccessesRefillIt(t *testing.T) {
	var budget resilience.Budget
	spend := func(now time.Time) (count int) {
		for allowed, _ := budget.Spend(now); allowed; allowed, _ = budget.Spend(now) {
			count++
		}
		return count
	}
	counts := []int{spend(start), spend(at(0.9)), spend(at(1)), spend(at(60))}
	for _, successes := range []int{3, 1000} {
		for range successes {
			budget.Earn()
		}
		counts = append(counts, spend(at(60)))
	}
	if fmt.Sprint(counts) != "[32 0 1 1 3 32]" {
		t.Error(counts)
	}
}

func TestPacerSavesNothingUp(t *testing.T) {
	var pacer resilience.Pacer
	pacer.Pay(start, 1, 10)
	pacer.Pay(at(60), 5, 10)
	if allowed, next := pacer.Allows(at(60.4)); allowed || next.Sub(at(60.5)).Abs() > 11*time.Millisecond {
		t.Errorf("allowed %v, next at %s", allowed, next)
	}
}

func TestLimiterFallsWithTimeoutsAndGrowsBack(t *testing.T) {
	const ceiling = 64
	var limiter resilience.Limiter
	var limits []int
	second := 0.0
	run := func(seconds int, sample resilience.Sample) {
		for range seconds {
			sample.Concurrency = limiter.Calls(ceiling)
			limiter.Record(sample)
			second++
			limiter.Tick(at(second), ceiling)
			limits = append(limits, limiter.Calls(ceiling))
		}
	}
	limiter.Tick(start, ceiling)
	run(7, resilience.Sample{TimedOut: 1})
	run(15, resilience.Sample{Accepted: 1})
	if got := fmt.Sprint(limits); got != "[32 16 8 4 2 1 1 2 3 4 5 6 7 8 9 11 15 23 42 64 64 64]" || limiter.Pace() != 0 {
		t.Error(got)
	}
	limiter.Record(resilience.Sample{Throttled: 1, Concurrency: 1})
	for range 100 {
		limiter.Record(resilience.Sample{Accepted: 1, Concurrency: 1})
	}
	if limiter.Tick(at(second+1), ceiling); limiter.Pace() != 95 {
		t.Errorf("a pace of %v after 100 calls were taken", limiter.Pace())
	}
}

func fill(member *resilience.Member, background bool) (count int) {
	for member.Acquire(background) {
		count++
	}
	return count
}

func TestPoolKeepsReservesAndSharesTheRestEvenly(t *testing.T) {
	pool := resilience.NewPool(10)
	greedy, late, snapshot := pool.Join(), pool.Join(), pool.Join()
	greedy.Reserve(1)
	late.Reserve(2)
	snapshot.Reserve(1)
	counts := []int{fill(greedy, false), fill(snapshot, true), fill(late, false)}
	// Each slot that the greedy one gives back is offered to all, until it has no more than its share.
	for range 20 {
		greedy.Release()
		counts[0] += fill(greedy, false) - 1
		counts[1] += fill(snapshot, true)
		counts[2] += fill(late, false)
	}
	if fmt.Sprint(counts, pool.Usage()) != "[4 1 5] {10 10 3}" {
		t.Fatal(counts, pool.Usage())
	}
	late.Withdraw()
	greedy.Withdraw()
	late.Release()
	select {
	case <-snapshot.Woken:
	default:
		t.Error("the snapshot was not woken for a slot that nobody else wants")
	}
}

func TestTopKFindsTheHeavyAmongMany(t *testing.T) {
	var sketch resilience.TopK[int]
	same := func(key int) int { return key }
	for n := range 100_000 {
		sketch.Add(map[bool]int{true: -1 - n%3/2, false: n}[n%10 < 3], 1, same)
	}
	top := sketch.Top(1000)
	if len(top) > 64 || top[0].Key != -1 || top[1].Key != -2 || top[0].Share > 0.201 || top[0].Share < 0.2-1.0/65 {
		t.Fatal(top[:2], len(top))
	}
	for range 20 {
		sketch.Fade()
	}
	if len(sketch.Top(1)) > 0 {
		t.Error("it never forgets")
	}
}

func TestTicksAreStableAndSpread(t *testing.T) {
	places := map[int]bool{}
	for host := range 100 {
		name := fmt.Sprint("host-", host)
		first := resilience.NextTick(at(12.3), time.Minute, name)
		if wait := first.Sub(at(12.3)); wait < 30*time.Second || wait > 90*time.Second || resilience.NextTick(first.Add(time.Second), time.Minute, name).Sub(first) != time.Minute {
			t.Fatalf("%s ticks after %s, and not a period later", name, wait)
		}
		places[first.Second()/6] = true
	}
	if len(places) != 10 {
		t.Errorf("the hosts use only %d tenths of the period", len(places))
	}
}
