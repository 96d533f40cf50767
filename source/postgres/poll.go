// Package postgres reads events from a Postgres database.
package postgres

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/outbox"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
)

// PollConfig configures the source "postgres-poll". A zero value means the default.
type PollConfig struct {
	// URL is a libpq URL or keyword string. It may name a transaction pooler, or several hosts, of which relay picks the
	// writable one. `PG*` variables fill in what it omits. Required.
	URL   string `yaml:"url" relay:"store" example:"postgres://localhost/app"`
	Login `yaml:",inline"`
	// Table is the outbox, as "name" or "schema.name", in exact letter case. The default is "outbox", or the preset's.
	Table string `yaml:"table" relay:"table,label"`
	// Preset sets the table and its columns to those of another tool's outbox: "debezium", "aws-sample", "watermill" or "eventuate".
	// The default is none.
	Preset string `yaml:"preset" relay:"content" choices:"debezium,aws-sample,watermill,eventuate"`
	// Columns names the outbox's columns, where they are not the preset's or relay's own.
	Columns Columns `yaml:"columns" relay:"content"`
	// Constants give every event a fixed value, in place of a column that the outbox lacks.
	Constants Constants `yaml:"constants" relay:"content"`
	// Capture can only be "outbox" when polling. The default is "outbox".
	Capture string `yaml:"capture" choices:"outbox"`
	// Progress is how relay keeps track of what it has sent. "cursor" changes no row and needs a txid. "delete" and "mark"
	// need none, and serve one sink; see docs/reference/existing-tables.md#delete-and-mark. The default is "cursor", or the preset's.
	Progress string `yaml:"progress" choices:"cursor,delete,mark"`
	// Mark gives the values of a column whose type does not imply them, for `progress: mark`.
	Mark Mark `yaml:"mark"`
	// PollInterval is the longest pause between two polls of an idle table. While events flow it is at most 250 µs. The default is
	// 50ms.
	PollInterval time.Duration `yaml:"poll_interval"`
	// BatchSize is the most rows that one query fetches, at most 100,000. A page is also cut at a quarter of the sink's
	// buffer, and at 4 MiB. The default is 5000.
	BatchSize int `yaml:"batch_size"`
	// MaxEventSize is the size past which an event is rejected, at most "128MiB". A larger row is not even loaded by a
	// query. The default is 8MiB.
	MaxEventSize int `yaml:"max_event_size" unit:"bytes"`
	// Timeout is how long one query may take. The default is 15s.
	Timeout time.Duration `yaml:"timeout"`
	// Retention is the age at which the outbox's delivered rows are deleted; see docs/reference/postgres.md#retention. The default is
	// to keep them all.
	Retention time.Duration `yaml:"retention"`
}

// Mark gives the values of the column that `progress: mark` sets. Set both or neither.
type Mark struct {
	// Pending is the value of a row that has yet to be sent. The default is NULL for a timestamp, and false, 0 or NULL otherwise.
	Pending string `yaml:"pending"`
	// Processed is the value that relay sets. The default is the time, true or 1.
	Processed string `yaml:"processed"`
}

const cursor = "cursor"

// NewPoll returns a source that polls an outbox table. It does not connect.
func NewPoll(config PollConfig) (relay.Source, error) {
	cursored, queue, err := newPoll(config)
	if err != nil {
		return nil, err
	}
	return config.switchable(cursored, queue)
}

// newPoll returns one of the two sources, as the config's progress says.
func newPoll(config PollConfig) (*poll.Source, *tablequeue.Source, error) {
	connection, urlErr := pgdb.ParseLogin(config.URL, pgdb.Login(config.Login))
	spec, specErr := newSpec(config.Table, config.Preset, config.Columns, config.Constants)
	limits, limitsErr := newLimits(config.BatchSize, config.MaxEventSize, config.Timeout)
	progress, mark, progressErr := config.progress()
	var captureErr error
	if config.Capture != "" && config.Capture != "outbox" {
		captureErr = keyError("capture", "polling cannot capture %q; use outbox, or type postgres-wal", config.Capture)
	}
	if err := errors.Join(urlErr, specErr, limitsErr, progressErr, captureErr); err != nil {
		return nil, nil, err
	}
	table := &outbox.Outbox{Connection: connection, Spec: spec, Limits: limits, Retention: config.Retention}
	interval := cmp.Or(config.PollInterval, 50*time.Millisecond)
	if progress == cursor {
		return &poll.Source{Outbox: table, Interval: interval}, nil, nil
	}
	return nil, &tablequeue.Source{Outbox: table, Progress: progress, Pending: mark.Pending, Processed: mark.Processed, Interval: interval}, nil
}

// progress applies the preset's defaults, and refuses a key that the mode would ignore.
func (c PollConfig) progress() (tablequeue.Progress, Mark, error) {
	tool, known := outboxrow.Tools[c.Preset]
	progress := tablequeue.Progress(cmp.Or(c.Progress, tool.Progress, cursor))
	mark := c.Mark
	if mark == (Mark{}) && c.Columns.ProcessedAt == "" {
		mark = Mark{Pending: tool.Pending, Processed: tool.Processed}
	}
	if !known && c.Preset != "" && c.Progress == "" {
		return progress, mark, nil // The preset would set the mode, and newSpec reports that it is unknown.
	}
	if progress != cursor && progress != tablequeue.Delete && progress != tablequeue.Mark {
		return progress, mark, keyError("progress", "unknown mode %q; use cursor, delete or mark", progress)
	}
	const onlyMark = "has no use with progress %s, which sends every row; remove it, or set `progress: mark`"
	var errs []error
	if progress != tablequeue.Mark && c.Columns.ProcessedAt != "" {
		errs = append(errs, keyError("columns.processed_at", onlyMark, progress))
	}
	if progress == tablequeue.Delete && c.Retention > 0 {
		errs = append(errs, keyError("retention",
			"has no use with progress delete, which keeps no delivered row; remove it, or set `progress: mark`"))
	}
	hasTwoValues := mark.Pending != "" && mark.Processed != "" && mark.Pending != mark.Processed
	switch {
	case progress != tablequeue.Mark && c.Mark != Mark{}:
		errs = append(errs, keyError("mark", onlyMark, progress))
	case mark != Mark{} && (!hasTwoValues || strings.Contains(mark.Pending+mark.Processed, "\x00")):
		errs = append(errs, keyError("mark", "needs two different values, as in {pending: NEW, processed: SENT}"))
	}
	return progress, mark, errors.Join(errs...)
}
