package postgres

import (
	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/poll"
	"github.com/relay/relay/source/postgres/internal/switching"
	"github.com/relay/relay/source/postgres/internal/tablequeue"
	"github.com/relay/relay/source/postgres/internal/wal"
	walconfig "github.com/relay/relay/source/postgres/internal/wal/config"
)

// switchable lets a polling source carry on from the checkpoint of another type, where that is safe.
func (c PollConfig) switchable(cursored *poll.Source, queue *tablequeue.Source) (relay.Source, error) {
	streaming := WALConfig{
		URL: c.URL, Login: c.Login, Table: c.Table, Preset: c.Preset, Columns: c.Columns, Constants: c.Constants,
		BatchSize: c.BatchSize, MaxEventSize: c.MaxEventSize, Timeout: c.Timeout,
	}
	streaming.Columns.ProcessedAt = ""
	other, err := newWAL(streaming)
	if err != nil {
		return nil, err
	}
	if queue != nil {
		return switching.Queue{Table: queue, WAL: other}, nil
	}
	return switching.NewPolling(switching.Types{Poll: cursored, WAL: other, Queue: c.withProgress}), nil
}

// switchable lets the WAL carry on from a checkpoint that was made by polling the same outbox.
func (c WALConfig) switchable(source *wal.Source) (relay.Source, error) {
	if source.Config.Capture != walconfig.Outbox {
		return source, nil
	}
	polling := PollConfig{
		URL: c.URL, Login: c.Login, Table: c.Table, Preset: c.Preset, Columns: c.Columns, Constants: c.Constants, Progress: cursor,
		BatchSize: c.BatchSize, MaxEventSize: c.MaxEventSize, Timeout: c.Timeout,
	}
	other, _, err := newPoll(polling)
	if err != nil {
		return nil, err
	}
	return switching.NewStreaming(switching.Types{Poll: other, WAL: source, Queue: polling.withProgress}), nil
}

// withProgress returns the source that the config would give with other keys for its progress.
func (c PollConfig) withProgress(settings tablequeue.Settings) (*tablequeue.Source, error) {
	c.Progress = string(settings.Progress)
	c.Columns.ProcessedAt = settings.Column
	c.Retention = 0
	c.Mark = Mark{Pending: settings.Pending, Processed: settings.Processed}
	_, queue, err := newPoll(c)
	return queue, err
}
