package resilience

import (
	"hash/fnv"
	"time"
)

// pacerSlack is how far a late start is made up for. Timers always fire late.
const pacerSlack = 10 * time.Millisecond

// Pacer spaces work evenly. Each piece is paid for after it has started.
type Pacer struct{ next time.Time }

// Allows reports whether the next piece may start, and otherwise when it may.
func (p *Pacer) Allows(now time.Time) (bool, time.Time) { return !now.Before(p.next), p.next }

// Pay charges so many units at a rate per second. A rate of zero is no limit.
func (p *Pacer) Pay(now time.Time, units int, rate float64) {
	if rate == 0 {
		p.next = time.Time{}
		return
	}
	if earliest := now.Add(-pacerSlack); p.next.Before(earliest) {
		p.next = earliest
	}
	p.next = p.next.Add(time.Duration(float64(units) / rate * float64(time.Second)))
}

// NextTick returns the next time, between half a period and one and a half from
// now, at which a periodic task is due. The task starts at an offset derived from its
// name, so that hosts do not all work at once, and one host's load looks the same after a restart.
func NextTick(now time.Time, period time.Duration, name string) time.Time {
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(name)) // A hash never fails.
	const scatter = 0x9e3779b97f4a7c15
	offset := time.Duration(hash.Sum64() * scatter % uint64(period))
	due := now.Add(period/2 - offset).Truncate(period).Add(period + offset)
	return now.Add(due.Sub(now)) // Truncate has dropped the monotonic clock's reading, which this restores.
}
