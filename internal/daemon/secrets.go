package daemon

import (
	"log/slog"
	"maps"
	"slices"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/panics"
)

// secretWatch follows the files that a config names in ${file:PATH}.
type secretWatch struct {
	log *slog.Logger
	// seen is what the last look found, by path, and logged is the last fault that was logged for each.
	seen, logged map[string]secretState
	// refused has the changed values that the config could not take, and refusedBy the values that were then in force.
	refused, refusedBy config.Secrets
}

// secretState is a file's value, or else why it has none.
type secretState struct{ value, fault string }

// look returns the config with the values that have changed. Unless asked is set, it takes only a value that
// the last look saw too, since a file may be half written. A file that cannot be read keeps its value.
func (w *secretWatch) look(origin config.Origin, asked bool) (next config.Config, ok bool) {
	changed := w.read(origin.Secrets, asked)
	if len(changed) == 0 || !asked && maps.Equal(changed, w.refused) && maps.Equal(origin.Secrets, w.refusedBy) {
		return next, false
	}
	paths := slices.Sorted(maps.Keys(changed))
	next, err := withSecrets(origin, changed)
	if err == nil {
		w.log.Info("files that the config names have changed", "files", paths)
		w.refused = nil
		return next, true
	}
	// One unusable file must not hold back the others.
	for _, path := range paths {
		candidate, err := withSecrets(origin, config.Secrets{path: changed[path]})
		if err != nil {
			w.log.Error("the config cannot use a file's new value, so the previous value stays in force", "file", path, "reason", err)
			continue
		}
		w.log.Info("files that the config names have changed", "files", []string{path})
		next, origin, ok = candidate, candidate.Origin, true
		delete(changed, path)
	}
	w.refused, w.refusedBy = changed, origin.Secrets
	return next, ok
}

func (w *secretWatch) read(inForce config.Secrets, asked bool) (changed config.Secrets) {
	changed = config.Secrets{}
	seen, logged := map[string]secretState{}, map[string]secretState{}
	for path, value := range inForce {
		var now secretState
		var err error
		if now.value, err = config.ReadSecret(path); err != nil {
			now.fault = err.Error()
		}
		seen[path] = now
		switch {
		case !asked && now != w.seen[path]:
		case err != nil:
			if logged[path] = now; now != w.logged[path] {
				w.log.Warn("a file that the config names has no value, so the previous value stays in force", "reason", err)
			}
		case now.value != value:
			changed[path] = now.value
		}
	}
	w.seen, w.logged = seen, logged
	return changed
}

func withSecrets(origin config.Origin, changed config.Secrets) (next config.Config, err error) {
	err = panics.Catch(func() (err error) {
		next, err = origin.WithSecrets(changed)
		return err
	})
	return next, err
}
