package tablequeue

import (
	"encoding/json"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay"
)

func TestCostlyPollsArePaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const complete = "1:1:"
		for _, c := range []struct {
			took, rest time.Duration
			keys       []string
			listed     string
		}{
			{time.Millisecond, 0, []string{"1"}, complete},
			{time.Millisecond, shortestPause, nil, complete},
			{200 * time.Millisecond, 600 * time.Millisecond, []string{"1"}, complete},
			{10 * time.Second, 5 * time.Second, nil, complete},
			{200 * time.Millisecond, 0, []string{"1"}, ""},
		} {
			r := &reader{fetcher: &fetcher{}, interval: time.Second, keys: c.keys, listed: c.listed}
			if r.pace(c.took); time.Until(r.listAt) != c.rest {
				t.Errorf("%+v: rests for %s", c, time.Until(r.listAt))
			}
		}
	})
}

func FuzzPosition(f *testing.F) {
	seed, _ := json.Marshal(position{Kind: positionKind, Version: positionVersion, Page: 3, Listed: "5:9:7"})
	f.Add(string(seed))
	f.Fuzz(func(t *testing.T, text string) {
		at, err := parsePosition(relay.Position(text))
		if err != nil {
			return
		}
		if again, err := parsePosition(at.encode()); err != nil || again != at {
			t.Fatalf("%+v came back as %+v: %v", at, again, err)
		}
	})
}
