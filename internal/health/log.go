package health

import (
	"log/slog"
	"slices"
	"time"
)

// A problem is logged once it has lasted logAfter, and its end once it has been gone for clearAfter.
// So one failed call logs nothing, and a problem that comes and goes is logged once.
const (
	logAfter   = 3 * time.Second
	clearAfter = 5 * time.Second
)

// Log writes a line when a route's problem appears, and another when it clears. It is not safe for concurrent use.
type Log struct {
	Route  string
	Logger *slog.Logger
	seen   []sighting
}

type sighting struct {
	kind        string
	first, last time.Time
	logged      bool
}

// Update takes the route's present problems. The caller calls it about once a second.
func (l *Log) Update(now time.Time, problems []Problem) {
	for _, p := range problems {
		at := slices.IndexFunc(l.seen, func(s sighting) bool { return s.kind == p.Kind })
		if at < 0 {
			at = len(l.seen)
			l.seen = append(l.seen, sighting{kind: p.Kind, first: now})
		}
		seen := &l.seen[at]
		seen.last = now
		if !seen.logged && now.Sub(seen.first) >= logAfter {
			seen.logged = true
			// The level ERROR is for what needs a person, such as a halt, and that has a line of its own. An outage may end by itself.
			l.Logger.Warn("problem", "kind", p.Kind, "severity", p.Severity, "count", p.Count, "detail", Line(l.Route, p))
		}
	}
	l.seen = slices.DeleteFunc(l.seen, func(s sighting) bool {
		switch {
		case s.last.Equal(now), s.logged && now.Sub(s.last) < clearAfter:
			return false
		case s.logged:
			l.Logger.Info("problem cleared", "kind", s.kind, "lasted", s.last.Sub(s.first).Round(time.Second))
		}
		return true
	})
}
