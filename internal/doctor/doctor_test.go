package doctor

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
	"github.com/relay/relay/source/sourcetest"
)

// scripted is a sink whose check is a function.
type scripted struct {
	relay.Sink
	work func(*relay.Report)
}

func (s scripted) Features() relay.SinkFeatures {
	return relay.SinkFeatures{Check: func(_ context.Context, report *relay.Report, _ relay.WriteOptions) { s.work(report) }}
}

func checkTargets(works ...func(*relay.Report)) Result {
	pipeline := spec.Pipeline{Name: "app", Source: &sourcetest.MemorySource{}}
	for i, work := range works {
		pipeline.Targets = append(pipeline.Targets, &route.Target{Name: fmt.Sprint(i), Sink: scripted{work: work}})
	}
	return Summarize(Check(context.Background(), spec.Config{Pipelines: []spec.Pipeline{pipeline}}, time.Minute, nil)[1:])
}

func TestHangsAndPanicsCostOneDeadlineAndHideNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		defer close(release)
		hang := func(report *relay.Report) { report.Pass("first", "fine"); <-release }
		began := time.Now()
		result := checkTargets(hang, hang, func(*relay.Report) { panic("oops") }, func(report *relay.Report) { report.Warn("risk", "a; b") })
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
