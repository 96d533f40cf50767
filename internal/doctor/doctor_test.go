package doctor

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/term"
)

// scripted is a sink whose examination is a function.
type scripted struct {
	relay.Sink
	work func(*relay.Report)
}

func (s scripted) Features() relay.SinkFeatures {
	return relay.SinkFeatures{Check: func(_ context.Context, report *relay.Report, _ relay.WriteOptions) { s.work(report) }}
}

func examineTargets(works ...func(*relay.Report)) Result {
	pipeline := config.Pipeline{Name: "app", Source: overtaken{}}
	for i, work := range works {
		pipeline.Targets = append(pipeline.Targets, &route.Target{Name: fmt.Sprint(i), Sink: scripted{work: work}})
	}
	return Sum(Examine(context.Background(), config.Config{Pipelines: []config.Pipeline{pipeline}}, time.Minute)[1:])
}

func TestHangsAndPanicsCostOneDeadlineAndHideNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		defer close(release)
		hang := func(report *relay.Report) { report.Pass("first", "fine"); <-release }
		began := time.Now()
		result := examineTargets(hang, hang, func(*relay.Report) { panic("oops") }, func(report *relay.Report) { report.Warn("risk", "a; b") })
		var got []string
		for _, entry := range result.Findings {
			got = append(got, fmt.Sprint(entry.Name, " ", entry.Check, " ", entry.Level))
		}
		want := "app/0 first ok, app/0 deadline failure, app/1 first ok, app/1 deadline failure, app/2 panic failure, app/3 risk warning"
		if strings.Join(got, ", ") != want || time.Since(began) != time.Minute+grace {
			t.Errorf("after %s: %q", time.Since(began), got)
		}
	})
}

func TestTextIsColouredOnlyOnAScreenAndKeepsAServersWordsText(t *testing.T) {
	result := examineTargets(func(report *relay.Report) {
		report.Pass("connection", "fine")
		report.Fail("topic", "no \x1b[2J; make it")
	})
	want := `target app/0
  ok    connection  fine
  FAIL  topic       no \x1b[2J
                    fix: make it

1 passed, 0 skipped, 0 warnings, 1 failure`
	if got := result.Text(term.Screen{}); got != want {
		t.Errorf("got\n%s", got)
	}
	if got := result.Text(term.Screen{Colour: true}); !strings.Contains(got, "\x1b[31mFAIL\x1b[0m  topic") || strings.Contains(got, "\x1b[2J") {
		t.Errorf("got %q", got)
	}
}

// overtaken is a route whose source has always just dropped the position that was asked for.
type overtaken struct {
	relay.Source
}

func (overtaken) Features() relay.SourceFeatures { return relay.SourceFeatures{} }

// storeAt has a checkpoint at a position.
type storeAt struct {
	relay.Store
	now relay.Position
}

func (overtaken) Open(context.Context, relay.ReadOptions) (relay.Reader, error) {
	return nil, relay.ErrGap
}

func (o storeAt) Load(context.Context) (record relay.RouteRecord, _ error) {
	record.Position = o.now
	return record, nil
}

func TestALeaderThatMovesOnDuringTheCheckIsNoGap(t *testing.T) {
	var stored relay.Checkpoint
	stored.Position = "1"
	for now, want := range map[relay.Position]relay.Level{"1": relay.LevelFailure, "2": relay.LevelOK} {
		var report relay.Report
		examineHistory(t.Context(), &report, route.Config{Source: overtaken{}, Store: storeAt{now: now}}, stored)
		if got := report.Findings()[0]; got.Level != want {
			t.Errorf("at %s: %v", now, got)
		}
	}
}
