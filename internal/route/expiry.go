package route

import (
	"errors"
	"fmt"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/state"
)

const expiresAtHeader = "expires_at"

// errExpired begins the reason of a dead letter that came too late.
var errExpired = errors.New("expired")

// deadline is the earlier of the event's own and the ttl's, or zero if it has
// neither. A replayed event is late on purpose, and a barrier cannot be left out.
func deadline(event *relay.Event, ttl time.Duration) (at time.Time, unreadable bool) {
	if event.Replay != "" || event.Barrier {
		return time.Time{}, false
	}
	if ttl > 0 && !event.Time.IsZero() {
		at = event.Time.Add(ttl)
	}
	text, found := format.Header(event, expiresAtHeader)
	if !found {
		return at, false
	}
	own, err := parseExpiry(text)
	if err == nil && !own.IsZero() && (at.IsZero() || own.Before(at)) {
		at = own
	}
	return at, err != nil
}

// parseExpiry also reads a timestamptz as Postgres prints it, which is how a column becomes a header.
func parseExpiry(text string) (at time.Time, err error) {
	for _, layout := range [...]string{time.RFC3339, "2006-01-02 15:04:05Z07", "2006-01-02 15:04:05Z07:00"} {
		if at, err = time.Parse(layout, text); err == nil {
			break
		}
	}
	return at, err
}

// Diverts implements ordering.Siding. With no target an expired event is sent
// all the same: parking it would hold up its aggregate's fresh events for good.
func (p *pump) Diverts(event *relay.Event) error {
	if p.config.DeadLetter == nil {
		return nil
	}
	if at, _ := deadline(event, p.tuning.TTL); !at.IsZero() && time.Now().After(at) {
		return fmt.Errorf("%w at %s", errExpired, format.AppendTime(nil, at))
	}
	return nil
}

// noteLateness accounts for an event that the sink has accepted.
func (p *pump) noteLateness(event *relay.Event, now time.Time) {
	at, unreadable := deadline(event, p.tuning.TTL)
	if unreadable {
		p.metrics.warnings.WithLabelValues("expires_at").Inc()
		if p.due("expires_at", time.Minute) {
			p.log.Warn("ignored an expires_at header; write it in RFC 3339, like 2030-01-31T12:00:00Z", "id", state.Abridge(event.ID))
		}
	}
	if at.IsZero() || !now.After(at) {
		return
	}
	if p.metrics.late.Inc(); p.due("late", time.Minute) {
		cause := "it expired while it was being sent"
		if p.config.DeadLetter == nil {
			cause = "the sink has no target for expired events; name one in dead_letter"
		}
		p.log.Warn("delivered an event that had expired", "id", state.Abridge(event.ID), "reason", cause)
	}
}
