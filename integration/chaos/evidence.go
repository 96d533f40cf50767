package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"
)

const stateSQL = `SELECT jsonb_pretty(jsonb_build_object(
	'routes', (SELECT jsonb_agg(r) FROM relay.routes r), 'slots', (SELECT jsonb_agg(s) FROM pg_replication_slots s)))`

// keepEvidence adds to the run's folder what would go with the services. It gets as much as it can.
func (w *world) keepEvidence() error {
	// SIGQUIT ends the log with every goroutine's stack.
	w.survivor.stop(syscall.SIGQUIT)
	w.victim.stop(syscall.SIGQUIT)
	state, err := ask[string](context.Background(), w, stateSQL)
	failures := []error{err, os.WriteFile(w.path("postgres-state.json"), []byte(state), 0o600), w.postgres.SaveLogs(w.dir), w.kafka.SaveLogs(w.dir)}
	committed, err := w.committed()
	failures = append(failures, err)
	for pipeline, events := range committed {
		failures = append(failures, writeLines(w.path(pipeline+".committed.jsonl"), events))
	}
	for _, r := range routes {
		delivered, err := w.delivered(r)
		if failures = append(failures, err, writeLines(w.path(r.topic()+".delivered.jsonl"), delivered)); err != nil {
			break // Each further topic would take as long to fail.
		}
	}
	if err := errors.Join(failures...); err != nil {
		return fmt.Errorf("some of it is missing: %w", err)
	}
	return nil
}

func writeLines[Line any](path string, lines []Line) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	buffer := bufio.NewWriter(file)
	encoder := json.NewEncoder(buffer)
	for _, line := range lines {
		_ = encoder.Encode(line) // Flush returns the first error.
	}
	return errors.Join(buffer.Flush(), file.Close())
}
