package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"

	"github.com/relay/relay"
)

// Config has the keys of the sink "files".
type Config struct {
	// Directory gets a file for each aggregate, with a line for each event.
	Directory string `yaml:"directory" relay:"destination,label"`
	// MaxSize is the size of the largest payload. The default is 1MiB.
	MaxSize int `yaml:"max_size" unit:"bytes"`
}

// newSink checks the keys. It touches no file, so `relay check` works on any machine.
func newSink(config Config) (relay.Sink, error) {
	if config.Directory == "" {
		return nil, &relay.ConfigError{Key: "directory", Problem: "required; name the directory that gets the files"}
	}
	config.MaxSize = cmp.Or(config.MaxSize, 1<<20)
	return sink{config: config}, nil
}

type sink struct{ config Config }

func (sink) Features() relay.SinkFeatures { return relay.SinkFeatures{} }

// Connect also serves `relay doctor`, which shows its error as a problem and a fix.
func (s sink) Connect(context.Context, relay.WriteOptions) (relay.Writer, error) {
	directory, err := os.OpenRoot(s.config.Directory)
	if err != nil {
		return nil, relay.Misconfigured.Wrap(fmt.Errorf("%w; create the directory", err))
	}
	return writer{directory: directory, maxSize: s.config.MaxSize}, nil
}

type writer struct {
	directory *os.Root
	maxSize   int
}

func (writer) Features() relay.WriterFeatures { return relay.WriterFeatures{} }

// Limits leaves Serial unset, so relay sends an aggregate's next event only after the last one is accepted.
func (writer) Limits() relay.CallLimits { return relay.CallLimits{Events: 16, Bytes: 1 << 20} }

func (writer) Lane(context.Context, *relay.Event) (relay.Lane, error) { return relay.Lane{}, nil }

func (w writer) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	results := make([]relay.Result, len(events))
	for i, event := range events {
		results[i] = relay.ResultOf(w.write(ctx, event))
	}
	return results
}

// write returns nil only once the line is on disk, since relay never sends an accepted event again.
func (w writer) write(ctx context.Context, event *relay.Event) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if len(event.Payload) > w.maxSize {
		return relay.Rejected.Wrap(fmt.Errorf("the payload has %d bytes; raise max_size", len(event.Payload)))
	}
	name := url.PathEscape(event.AggregateType+"-"+event.AggregateID) + ".log"
	file, err := w.directory.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(file, "%s %q\n", event.ID, event.Payload)
	return errors.Join(err, file.Sync(), file.Close(), w.syncDirectory())
}

// syncDirectory makes a new file's name durable.
func (w writer) syncDirectory() error {
	directory, err := w.directory.Open(".")
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}

func (w writer) Close() { _ = w.directory.Close() }
