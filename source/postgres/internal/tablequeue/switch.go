package tablequeue

import (
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// Kind is the field "kind" of a position that was made with progress delete or mark.
const Kind = positionKind

// markValues are the source's Pending and Processed.
type markValues struct {
	Pending   string `json:"pending,omitempty"`
	Processed string `json:"processed,omitempty"`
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
	settings.Pending, settings.Processed = at.Mark.Pending, at.Mark.Processed
	return settings, nil
}

// CutOf returns the rows that lie before the position of a batch that has caught up.
func CutOf(text relay.Position) (outbox.Cut, error) {
	at, err := parsePosition(text)
	return outbox.Cut{Old: at.Listed}, err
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
