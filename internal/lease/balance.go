package lease

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/state"
)

const (
	// YieldPause is how long a leader that has accepted a bid leaves the lease alone. It is well over StandbyPause.
	YieldPause = time.Second

	// leastImbalance is how many more routes the leader's instance must run than a standby's, for a handover to help.
	leastImbalance = 2
	bidEvery       = time.Second
	// yieldEvery lets the bids catch up with each handover.
	yieldEvery = 2 * time.Second
	// A route that has come back from an instance is not given to it again so soon.
	yieldAgainAfter = 10 * time.Minute
	// bidFormat has the bidder's load, its name, a nonce, and a hash of the Identity note that it compared with its config.
	bidFormat = "%d %q %s %s"
)

// Load counts the routes that a process leads and is relaying. The zero value is ready for use, by any goroutine.
//
// Routes spread over the instances like this. A leader notes its process's load. A standby whose own load is
// lower by at least two bids for the route. The leader then stops cleanly and leaves the lease alone for a moment.
type Load struct {
	running atomic.Int64

	mutex     sync.Mutex
	yieldedAt time.Time
}

// Add counts routes that have started, or stopped if the number is negative.
func (l *Load) Add(routes int64) { l.running.Add(routes) }

// Note is the value of a leader's Load note. It is empty if the process has no route to spare.
func (l *Load) Note() string {
	if running := l.running.Load(); running >= leastImbalance {
		return strconv.FormatInt(running, 10)
	}
	return ""
}

// Bid offers to take the route from the leader, if that would even out the load. Only a standby with the leader's config bids.
func (c *Candidate) Bid(ctx context.Context, notes relay.Notes) {
	leader := identity.In(c.Key, notes)
	if leader.Name != c.Name || leader.Known() != c.Identity.Known() || c.rival != nil {
		return
	}
	theirs, _ := strconv.ParseInt(notes[state.Load], 10, 64) // No note is no load.
	ours := c.Load.running.Load()
	if theirs < ours+leastImbalance || time.Since(c.lastBidAt) < bidEvery {
		return
	}
	c.lastBidAt = time.Now()
	bid := fmt.Sprintf(bidFormat, ours, c.Holder, rand.Text(), identity.Hash(notes[relay.IdentityNote]))
	_ = c.Store.Note(ctx, state.Bid, bid) // It is made again in a moment.
}

// AcceptsBid reports whether the leader is to hand the route over for the bid in its notes.
// It refuses a standby that has not compared its config with this leader's.
func (c *Candidate) AcceptsBid(notes relay.Notes) bool {
	var theirs int64
	var bidder, nonce, compared string
	_, err := fmt.Sscanf(notes[state.Bid], bidFormat, &theirs, &bidder, &nonce, &compared)
	if err != nil || compared != identity.Hash(notes[relay.IdentityNote]) {
		return false
	}
	maps.DeleteFunc(c.yieldedAt, func(_ string, at time.Time) bool { return time.Since(at) >= yieldAgainAfter })
	if _, recently := c.yieldedAt[bidder]; recently || !c.Load.yieldsTo(theirs) {
		return false
	}
	if c.yieldedAt == nil {
		c.yieldedAt = map[string]time.Time{}
	}
	c.yieldedAt[bidder] = time.Now()
	return true
}

// yieldsTo reports whether the process may now hand a route to one with this load. If so, it counts the handover as made.
func (l *Load) yieldsTo(theirs int64) bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.running.Load() < theirs+leastImbalance || time.Since(l.yieldedAt) < yieldEvery {
		return false
	}
	l.yieldedAt = time.Now()
	return true
}
