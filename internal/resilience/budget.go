package resilience

import "time"

const (
	// BudgetSize is how many retries may come in a row before they slow down.
	BudgetSize = 32
	slowRetry  = time.Second
)

// Budget is a bucket of retries that only successes refill, one for one, so that
// retrying can at most double the calls that a sink takes well. It starts full.
type Budget struct {
	spent int
	last  time.Time
}

// Left is how many retries may be made at once.
func (b *Budget) Left() int { return BudgetSize - b.spent }

// Earn is for a call that delivered something.
func (b *Budget) Earn() { b.spent = max(0, b.spent-1) }

// Spend reports whether a retry may go now, and otherwise when it may. An empty
// budget still allows one a second, so nothing is ever given up.
func (b *Budget) Spend(now time.Time) (bool, time.Time) {
	if next := b.last.Add(slowRetry); b.spent == BudgetSize && now.Before(next) {
		return false, next
	}
	b.spent = min(b.spent+1, BudgetSize)
	b.last = now
	return true, time.Time{}
}
