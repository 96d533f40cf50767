package daemon

import (
	"context"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/spec"
)

// buggySource panics in each of its background tasks.
type buggySource struct{ relay.Source }

func (buggySource) Hold(context.Context, []string) error { return nil }

func (buggySource) Pruner() (time.Duration, func(context.Context) (int64, string, error)) {
	return time.Hour, func(context.Context) (int64, string, error) { panic("a bug in pruning") }
}

func (s buggySource) Features() relay.SourceFeatures {
	return relay.SourceFeatures{Retention: s, Orphans: s.orphans}
}

func (buggySource) orphans(context.Context, relay.Usage) ([]string, error) { panic("a bug in listing") }

func TestPanicInABackgroundTaskIsLogged(t *testing.T) {
	var logged strings.Builder
	configuration := spec.Config{InFlight: 1, Pipelines: []spec.Pipeline{{Name: "p", Source: buggySource{}}}}
	d := New(configuration, Options{Log: slog.New(slog.NewTextHandler(&logged, nil))})
	for _, p := range d.pruners(d.current.Load()) {
		p.pruneOnce(t.Context())
	}
	admin.ReportOrphans(t.Context(), configuration, "", d.log)
	for _, want := range []string{"a bug in pruning", "a bug in listing"} {
		if !strings.Contains(logged.String(), want) {
			t.Errorf("the log lacks %q: %s", want, &logged)
		}
	}
}
