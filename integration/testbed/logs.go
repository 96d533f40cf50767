package testbed

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// saveLogs joins into one file the logs of the processes that were started in dir, oldest first.
func saveLogs(dir, path string) error {
	entries, err := os.ReadDir(dir)
	var logs []os.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && strings.HasSuffix(entry.Name(), ".log") {
			logs = append(logs, info)
		}
	}
	slices.SortFunc(logs, func(a, b os.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	var joined []byte
	for _, log := range logs {
		content, readErr := os.ReadFile(filepath.Join(dir, log.Name()))
		joined, err = append(joined, content...), errors.Join(err, readErr)
	}
	return errors.Join(err, os.WriteFile(path, joined, 0o644))
}
