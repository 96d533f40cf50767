package ordering

import (
	"testing"
	"time"

	"github.com/relay/relay"
)

func FuzzExpiresAt(f *testing.F) {
	for _, seed := range []string{"2030-01-31T12:00:00Z", "2030-01-31 12:00:00.5+05:30", "0001-01-01T00:00:00Z", "infinity", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		event := &relay.Event{Time: time.Unix(2e9, 0), Headers: []relay.Header{{Name: ExpiresAtHeader, Value: text}}}
		byTTL := event.Time.Add(time.Hour)
		if at, unreadable := Deadline(event, time.Hour); at.IsZero() || at.After(byTTL) || unreadable && !at.Equal(byTTL) {
			t.Errorf("%q gives %s", text, at)
		}
	})
}
