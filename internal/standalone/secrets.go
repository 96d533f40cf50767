package standalone

import (
	"log/slog"
	"maps"
	"slices"

	"github.com/relay/relay/internal/config"
)

// secretWatch follows the files that a config names in ${file:PATH}.
type secretWatch struct {
	log *slog.Logger
	// lastRead is what the last poll found, and lastWarned the failure that has been logged. Both are by path.
	lastRead, lastWarned map[string]secretState
	// refused has the changed values that the config could not take, and refusedBy the values that were then in force.
	refused, refusedBy config.Secrets
}

// secretState is a file's value, or else why it has none.
type secretState struct{ value, failure string }

// poll returns the config with the values that have changed. Unless atOnce is set, it takes only a value that
// the last poll read too, since a file may be half written. A file that cannot be read keeps its value.
func (w *secretWatch) poll(origin config.Origin, atOnce bool) (next config.File, ok bool) {
	changed := w.readChanges(origin.Secrets, atOnce)
	alreadyRefused := maps.Equal(changed, w.refused) && maps.Equal(origin.Secrets, w.refusedBy)
	if len(changed) == 0 || alreadyRefused && !atOnce {
		return config.File{}, false
	}
	paths := slices.Sorted(maps.Keys(changed))
	next, err := catchParse(origin.WithSecrets, changed)
	if err == nil {
		w.log.Info("files that the config names have changed", "files", paths)
		w.refused = nil
		return next, true
	}
	// One unusable file must not hold back the others.
	for _, path := range paths {
		candidate, err := catchParse(origin.WithSecrets, config.Secrets{path: changed[path]})
		if err != nil {
			w.log.Error("the config cannot use a file's new value, so the previous value stays in force", "file", path, "reason", err)
			continue
		}
		w.log.Info("files that the config names have changed", "files", []string{path})
		next, ok = candidate, true
		origin = candidate.Origin
		delete(changed, path)
	}
	w.refused = changed
	w.refusedBy = origin.Secrets
	return next, ok
}

func (w *secretWatch) readChanges(inForce config.Secrets, atOnce bool) config.Secrets {
	changed := config.Secrets{}
	read := map[string]secretState{}
	warned := map[string]secretState{}
	for path, before := range inForce {
		value, err := config.ReadSecret(path)
		now := secretState{value: value}
		if err != nil {
			now.failure = err.Error()
		}
		read[path] = now
		switch {
		case now != w.lastRead[path] && !atOnce:
		case err != nil:
			if now != w.lastWarned[path] {
				w.log.Warn("a file that the config names has no value, so the previous value stays in force", "reason", err)
			}
			warned[path] = now
		case value != before:
			changed[path] = value
		}
	}
	w.lastRead = read
	w.lastWarned = warned
	return changed
}
