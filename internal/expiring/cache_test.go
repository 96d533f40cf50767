package expiring_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay/internal/expiring"
)

// issuer numbers its credentials. The tests run on a simulated clock.
type issuer struct {
	life  time.Duration
	calls int
	fault func() error
}

func (i *issuer) fetch(context.Context) (int, time.Time, error) {
	if i.calls++; i.fault != nil {
		return 0, time.Time{}, i.fault()
	}
	return i.calls, time.Now().Add(i.life), nil
}

func expect(t *testing.T, cache *expiring.Cache[int], after time.Duration, want int) {
	t.Helper()
	time.Sleep(after)
	if got, err := cache.Get(t.Context()); got != want || (err != nil) != (want == 0) {
		t.Fatalf("got %d, %v; want %d", got, err, want)
	}
}

func TestRenewsFiveMinutesEarlyOrHalfway(t *testing.T) {
	for life, renewal := range map[time.Duration]time.Duration{time.Hour: 55 * time.Minute, 4 * time.Minute: 2 * time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			cache := expiring.New((&issuer{life: life}).fetch)
			expect(t, cache, 0, 1)
			expect(t, cache, renewal-time.Second, 1)
			expect(t, cache, time.Second, 2)
		})
	}
}

func TestOldCredentialServesWhileRenewalsFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := &issuer{life: time.Hour}
		cache := expiring.New(source.fetch)
		expect(t, cache, 0, 1)
		source.fault = func() error { return errors.New("down") }
		expect(t, cache, 56*time.Minute, 1)
		if expect(t, cache, time.Second, 1); source.calls != 2 {
			t.Errorf("%d calls, want a pause after the failure", source.calls)
		}
		expect(t, cache, 3*time.Minute+30*time.Second, 0)
		source.fault = nil
		expect(t, cache, 0, 4)
	})
}

func TestSlowRenewalDelaysCallersOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, release := &issuer{life: time.Hour}, make(chan error)
		defer close(release)
		cache := expiring.New(source.fetch)
		expect(t, cache, 0, 1)
		source.fault = func() error { return <-release }
		began := time.Now()
		expect(t, cache, 56*time.Minute, 1)
		expect(t, cache, 0, 1)
		if waited := time.Since(began) - 56*time.Minute; waited != time.Second {
			t.Errorf("waited %s", waited)
		}
	})
}
