package route

import (
	"fmt"
	"time"

	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/state"
	"github.com/relay/relay/ordering"
)

// addRecentLetter counts, for the route's problems, a dead letter that the target has accepted.
func (r *Route) addRecentLetter(letter *delivery.Letter, target string) {
	reason := state.Abridge(fmt.Sprint(letter.Reason))
	r.stats.Update(func(s *routestats.Stats) {
		if letter.Action.Kind == ordering.Expire {
			s.RecentExpired.Add(time.Now(), target, reason)
		} else {
			s.RecentRejected.Add(time.Now(), target, reason)
		}
	})
}

// addRecentLate counts, for the route's problems, an expired event that the sink has accepted.
func (r *Route) addRecentLate(now time.Time) {
	r.stats.Update(func(s *routestats.Stats) { s.RecentLate.Add(now, "", "") })
}
