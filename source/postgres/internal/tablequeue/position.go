package tablequeue

import (
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/mvcc"
	"github.com/relay/relay/source/postgres/internal/positions"
	"github.com/relay/relay/source/postgres/internal/rowset"
	"github.com/relay/relay/source/postgres/internal/serial"
)

// Kind is the field "kind" of a position that was made with progress delete or mark.
const Kind = positions.Queue

// position is the stored form of a relay.Position. It does not say which rows are left; the table does.
type position struct {
	positions.Header
	// Origin is a catalog.Table's, and Progress says what makes a row pending.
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

// markValues are the source's Pending and Processed.
type markValues struct {
	Pending   string `json:"pending,omitempty"`
	Processed string `json:"processed,omitempty"`
}

func (p position) encode() relay.Position { return positions.Encode(p) }

func parsePosition(text relay.Position) (position, error) {
	return positions.Decode[position](text, Kind)
}

// start returns the position before every pending row.
func (q *queue) start() position {
	return position{Header: positions.New(Kind), Origin: q.table.Origin, Progress: q.progress, Order: q.order.Name}
}

func (p position) reached(end position) bool {
	return p.Origin == end.Origin && mvcc.Covers(p.Listed, end.Listed)
}

// followRenames gives the position today's names of the columns that order and mark the rows.
func (p *position) followRenames(q *queue) {
	if q.table.IsRenamed(p.Order, q.order) {
		p.Order = q.order.Name
	}
	marked, wasMark := strings.CutPrefix(p.Progress, string(Mark)+" ")
	if wasMark && q.marked != "" && q.table.IsRenamed(marked, q.table.Column(outboxrow.ProcessedAt)) {
		p.Progress = q.progress
	}
}

// check makes sure that the table is the one whose rows the route has been removing.
func (p position) check(q *queue) error {
	switch sequence := q.order.Sequence; {
	case p.Origin != q.table.Origin:
		return q.table.OtherOrigin(p.Origin)
	case p.Progress != q.progress:
		return relay.Gapf("the checkpoint was made with progress %q, not %q, so rows that were sent may count as pending",
			p.Progress, q.progress)
	case p.Order != q.order.Name:
		// Accepting this raises the generation, so that sequences do not fall.
		return relay.Gapf("the checkpoint was made in the order of column %q, not %q, so new events could have lower sequences than old ones",
			p.Order, q.order.Name)
	case sequence != nil && sequence.Last != nil && *sequence.Last < p.High:
		return serial.Restarted(q.table, q.order, p.High, *sequence.Last)
	}
	return nil
}

// Settings are the keys that decide which rows are pending.
type Settings struct {
	Progress                   Progress
	Column, Pending, Processed string
}

// SettingsOf returns the keys that a position was made with, for a config that no longer has them.
func SettingsOf(text relay.Position) (Settings, error) {
	at, err := parsePosition(text)
	progress, column, _ := strings.Cut(at.Progress, " ")
	settings := Settings{Progress: Progress(progress), Column: column}
	switch {
	case err != nil || settings.Progress == Delete:
		return settings, err
	case settings.Progress != Mark:
		return settings, relay.Gapf("the checkpoint is damaged: it has the progress %q", at.Progress)
	case at.Mark == nil:
		return settings, relay.Gapf("the checkpoint was made with `progress: mark` by an earlier release, and does not say which rows were sent; " +
			"to lose and repeat nothing, run `relay run --drain` once with the old config, and then change it")
	}
	settings.Pending = at.Mark.Pending
	settings.Processed = at.Mark.Processed
	return settings, nil
}

// BoundaryOf returns the boundary among the table's rows at the position of a batch that has caught up.
func BoundaryOf(text relay.Position) (rowset.Boundary, error) {
	at, err := parsePosition(text)
	return rowset.Boundary{Old: at.Listed}, err
}

// WithSettings returns the position with what SettingsOf needs. A reader's positions keep that.
func (s *Source) WithSettings(text relay.Position) relay.Position {
	at, err := parsePosition(text)
	if err != nil || s.Progress != Mark {
		return text
	}
	at.Mark = &markValues{s.Pending, s.Processed}
	return at.encode()
}
