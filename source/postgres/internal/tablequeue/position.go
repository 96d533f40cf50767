package tablequeue

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

const (
	positionKind    = "postgres-pending"
	positionVersion = 1
)

// position is the stored form of a relay.Position. It does not say which rows are left; the table does.
type position struct {
	Kind    string `json:"kind"`
	Version int    `json:"version"`
	// Origin is an outbox.Table's, and Progress says what makes a row pending.
	Origin   string `json:"origin"`
	Progress string `json:"progress"`
	// Mark is set with progress mark, so that a route can still find the pending rows after its config has changed to another type.
	Mark *markValues `json:"mark,omitempty"`
	// Page counts the batches with events that lie before the position.
	Page uint64 `json:"page"`
	// Listed is a snapshot that sees only rows before the position, or is empty.
	Listed string `json:"listed,omitempty"`
	// Order is the column that gave the events their sequences, and High its highest value, if it draws from a sequence.
	Order string `json:"order"`
	High  int64  `json:"high,omitempty"`
	// Drawn is set if Order comes from a sequence that steps by 1. A reader adds it to a position that lacks it.
	Drawn *drawn `json:"drawn,omitempty"`
}

func (p position) encode() relay.Position {
	text, _ := json.Marshal(p) // Strings and numbers always encode.
	return relay.Position(text)
}

func parsePosition(text relay.Position) (position, error) {
	var p position
	if err := json.Unmarshal([]byte(text), &p); err != nil || p.Kind != positionKind {
		return position{}, relay.Gapf("the checkpoint was not made with `progress: delete` or `progress: mark`, so rows that are still in the table may have been sent")
	}
	if p.Version != positionVersion {
		return position{}, relay.Misconfigured.Wrap(fmt.Errorf("the checkpoint has format %d, which this release cannot read; upgrade relay", p.Version))
	}
	return p, nil
}

func (p position) reached(end position) bool {
	done, err := outbox.ParseSnapshot(p.Listed)
	wanted, endErr := outbox.ParseSnapshot(end.Listed)
	return err == nil && endErr == nil && p.Origin == end.Origin && done.Covers(wanted)
}

// followRenames gives the position today's names of the columns that order and mark the rows.
func (p *position) followRenames(table *shape) {
	if table.IsRenamed(p.Order, table.order) {
		p.Order = table.order.Name
	}
	marked, wasMark := strings.CutPrefix(p.Progress, string(Mark)+" ")
	if wasMark && table.marked != "" && table.IsRenamed(marked, table.Column(outbox.ProcessedAt)) {
		p.Progress = table.progress
	}
}

// check makes sure that the table is the one whose rows the route has been removing.
func (p position) check(table *shape) error {
	switch sequence := table.order.Sequence; {
	case p.Origin != table.Origin:
		return table.OtherOrigin(p.Origin)
	case p.Progress != table.progress:
		return relay.Gapf("the checkpoint was made with progress %q, not %q, so rows that were sent may count as pending", p.Progress, table.progress)
	case p.Order != table.order.Name:
		// Accepting this raises the generation, so that sequences do not fall.
		return relay.Gapf("the checkpoint was made in the order of column %q, not %q, so new events could have lower sequences than old ones", p.Order, table.order.Name)
	case sequence != nil && sequence.Last != nil && *sequence.Last < p.High:
		return table.SequenceFell(table.order, p.High, *sequence.Last)
	}
	return nil
}
