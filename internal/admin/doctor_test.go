package admin

import (
	"context"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
)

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
		checkHistory(t.Context(), &report, route.Config{Source: overtaken{}, Store: storeAt{now: now}}, stored)
		if got := report.Findings()[0]; got.Level != want {
			t.Errorf("at %s: %v", now, got)
		}
	}
}
