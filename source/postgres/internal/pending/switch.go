package pending

import (
	"fmt"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// Kind is the field "kind" of a position that was made with progress delete or mark.
const Kind = positionKind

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
		return settings, fmt.Errorf("%w: the checkpoint is damaged: it has the progress %q", relay.ErrGap, at.Progress)
	}
	return settings, fmt.Errorf("%w: the checkpoint was made with `progress: mark`, and does not say which rows were sent", relay.ErrGap)
}

// CutOf returns the rows that lie before the position of a batch that has caught up.
func CutOf(text relay.Position) (outbox.Cut, error) {
	at, err := parsePosition(text)
	return outbox.Cut{Old: at.Listed}, err
}
