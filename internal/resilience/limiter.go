package resilience

import (
	"math"
	"time"
)

const (
	limiterInterval = time.Second
	// A sink's pace is set to this part of the rate that it was seen to take.
	paceMargin = 0.95
	leastPace  = 1
	// The limits grow faster with each interval that has no trouble, so that they are probed gently and a recovery is found soon.
	firstGrowth  = 0.01
	growthFactor = 1.5
	// mostFutileCuts is how many cuts in a row may fail to reduce throttling before relay stops taking itself for the cause.
	mostFutileCuts = 3
	// mostTolerated is the largest share of throttled events at which relay may return to full speed.
	mostTolerated = 0.6
)

// Limiter finds how many calls a sink takes at once, and how many a second. Once
// a second it cuts both by the share that was throttled or timed out, or else
// raises them. The pace is needed because a quick sink can throttle even one call at a time.
type Limiter struct {
	// cut is how far the limit on calls is below the ceiling, and pace is zero if there is none.
	cut  int
	pace float64

	// The present interval began at began, and has had so many calls, whose samples are summed in tally.
	began time.Time
	calls float64
	tally Sample
	// growth is the share by which the last interval raised the limits.
	growth float64

	// lastRate is the last interval's rate if that was paced, and lastShare its share of throttled events.
	lastRate, lastShare float64
	// tolerated is the share of throttled events that causes no cut.
	tolerated  float64
	futileCuts int
}

// Sample is one call's result, as shares of its events.
type Sample struct {
	Accepted, Throttled, TimedOut float64
	// Concurrency is how many calls were open once it had started.
	Concurrency int
}

// Calls is how many may be open at once.
func (l *Limiter) Calls(ceiling int) int { return max(1, ceiling-l.cut) }

// Pace is how many calls may start in a second, or zero for any number.
func (l *Limiter) Pace() float64 { return l.pace }

// Record counts a call that has ended.
func (l *Limiter) Record(sample Sample) {
	l.calls++
	l.tally.Accepted += sample.Accepted
	l.tally.Throttled += sample.Throttled
	l.tally.TimedOut += sample.TimedOut
	l.tally.Concurrency = max(l.tally.Concurrency, sample.Concurrency)
}

// Tick adjusts the limits if an interval is over. Call it at least a few times a second.
func (l *Limiter) Tick(now time.Time, ceiling int) {
	elapsed := now.Sub(l.began)
	if l.calls == 0 && l.pace == 0 {
		l.began = now // An interval starts with its first call.
		return
	}
	if elapsed < limiterInterval {
		return
	}
	rate := l.tally.Accepted / elapsed.Seconds()
	calls := max(1, l.calls)
	wasPaced := l.pace != 0
	throttled := l.throttledShare(l.tally.Throttled / calls)
	if trouble := throttled + l.tally.TimedOut/calls; trouble > 0 {
		used := float64(min(l.Calls(ceiling), l.tally.Concurrency))
		l.cut = ceiling - int(math.Ceil(used*max(0.5, 1-trouble)))
		l.growth = 0
		if throttled > 0 {
			l.setPace(rate)
		}
	} else {
		l.grow(rate, ceiling)
	}
	// An interval with no pace had the burst that the sink saves up, so its rate says little.
	l.lastRate = 0
	if wasPaced {
		l.lastRate = rate
	}
	l.began = now
	l.calls = 0
	l.tally = Sample{}
}

func (l *Limiter) setPace(rate float64) {
	// A sink that counts by its own seconds may have split its allowance unevenly over two of the limiter's.
	if l.lastRate > 0 && rate > 0 {
		rate = (rate + l.lastRate) / 2
	}
	l.pace = max(leastPace, paceMargin*rate)
}

func (l *Limiter) grow(rate float64, ceiling int) {
	l.growth = min(1, max(firstGrowth, growthFactor*l.growth))
	if rate > 0 {
		step := max(1, int(l.growth*float64(l.Calls(ceiling))))
		l.cut = max(0, min(l.cut, ceiling-1)-step)
	}
	l.pace *= 1 + l.growth
	// A pace that is far above the traffic no longer limits anything.
	if l.growth == 1 && l.pace > 8*rate {
		l.pace = 0
	}
}

// throttledShare takes an interval's share of throttled events and returns it. It returns zero instead if slowing
// down has been shown not to lower the share, as when one key is hot or a quota is shared with others.
func (l *Limiter) throttledShare(share float64) float64 {
	before := l.lastShare
	l.lastShare = share
	switch {
	case share == 0:
		l.futileCuts = 0
		l.tolerated *= 0.8
		return 0
	case share <= l.tolerated:
		return 0
	case before == 0 || share < before/2:
		l.futileCuts = 0
	default:
		l.futileCuts++
	}
	l.tolerated = 0
	if l.futileCuts >= mostFutileCuts {
		l.futileCuts = 0
		l.tolerated = min(1.5*max(share, before), mostTolerated)
	}
	return share
}
