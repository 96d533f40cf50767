package route_test

import (
	"context"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
)

type warningSink struct{ relay.Sink }

func (s warningSink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	options.Warn("unsigned", "set secret")
	return s.Sink.Connect(ctx, options)
}

func TestADeadLetterTargetsWarningNamesIt(t *testing.T) {
	simulate(t, func(w *world) {
		var log strings.Builder
		w.log = slog.NewTextHandler(&log, nil)
		target := newWorld(w.t, "target")
		w.config.OnReject, w.config.DeadLetter = route.DeadLetter, &route.Target{Name: "rejects", Sink: warningSink{modelSink{target}}, Tuning: target.config.Tuning}
		w.onEvent = failing("a1", errPoison)
		w.commit("a1")
		running := w.start("a")
		pass(time.Second)
		if running.stop(); !strings.Contains(log.String(), "dead-letter target rejects: set secret") {
			w.t.Error(log.String())
		}
	})
}
