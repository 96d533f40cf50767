package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

func testWeather(t *testing.T, seed uint64, lanes ...lane) *weather {
	notes := testkit.Must(openJournal(t.TempDir()))(t)
	t.Cleanup(notes.close)
	return newWeather(lanes, seed, notes)
}

func lasting(ctx context.Context, b blow) error { return sleep(ctx, b.lasting) }

func TestSeedFixesTheFaultsHoweverStormsCutThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		draw := func(seed uint64, storms ...int) (blows []string) {
			record := func(ctx context.Context, b blow) error {
				blows = append(blows, fmt.Sprint(b.kind, b.after, b.lasting, b.choice))
				return lasting(ctx, b)
			}
			w := testWeather(t, seed,
				lane{"watched", time.Second, []fault{{"a", nil, record}, {"b", nil, record}, {"c", nil, record}}},
				lane{"other", time.Second, []fault{{"d", nil, lasting}}})
			for _, faults := range storms {
				testkit.Check(t, w.storm(t.Context(), faults))
			}
			return blows[:20]
		}
		whole := draw(1, 100)
		if cut := draw(1, 7, 13, 80); !slices.Equal(whole, cut) {
			t.Errorf("one seed gave\n%q and\n%q", whole, cut)
		}
		if slices.Equal(whole, draw(2, 100)) {
			t.Error("two seeds gave the same faults")
		}
	})
}

func TestStormWaitsForEveryKindOfFault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		storm := func(readyAfter time.Duration) (*weather, error) {
			began := time.Now()
			ready := func() error {
				if time.Since(began) < readyAfter {
					return errors.New("not yet")
				}
				return nil
			}
			w := testWeather(t, 1, lane{"eager", time.Second, []fault{{"common", nil, lasting}}}, lane{"late", time.Second, []fault{{"rare", ready, lasting}}})
			return w, w.storm(t.Context(), 1)
		}
		if w, err := storm(time.Minute); err != nil || w.struck["rare"] != 1 {
			t.Errorf("%s: %v", w, err)
		}
		if w, err := storm(time.Hour); err == nil || !strings.Contains(err.Error(), "never came") {
			t.Errorf("%s: %v", w, err)
		}
	})
}

func TestEachFigureCanShowALeak(t *testing.T) {
	baseline := usage{goroutines: 200, files: 50, heap: 20 * mebibyte}
	testkit.Check(t, usage{210, 55, 22 * mebibyte, 0}.grownFrom(baseline))
	for _, grown := range []usage{{300, 50, 20 * mebibyte, 0}, {200, 100, 20 * mebibyte, 0}, {200, 50, 40 * mebibyte, 0}} {
		if grown.grownFrom(baseline) == nil {
			t.Errorf("%s passed", grown)
		}
	}
}

func TestOnlyExactlyOnceForbidsRepeats(t *testing.T) {
	delivery := history.Delivery{ID: "a1", Aggregate: "a", Sequence: "1"}
	report := history.Check([]history.Event{{ID: "a1", Aggregate: "a", Version: 1}}, []history.Delivery{delivery, delivery})
	for _, r := range routes {
		if err := r.verdict(report); (err != nil) != r.exactlyOnce {
			t.Errorf("%s: %v", r, err)
		}
	}
}
