// Package stdout prints events, one to a line.
package stdout

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/internal/wire"
)

// Config configures the sink "stdout". A zero value means the default.
type Config struct {
	// Format is "envelope" (the default), "raw", "cloudevents" or "debezium". A raw
	// payload is printed byte for byte, so it may take several lines.
	Format string `yaml:"format"`
	// Converter is the Kafka Connect converter that the format "debezium" imitates for an outbox:
	// "string" (the default), "json", "json-expanded" or "json-schema".
	Converter string `yaml:"converter"`
	// CloudEvents has the settings of the format "cloudevents".
	CloudEvents relay.CloudEvents `yaml:"cloudevents"`
	// Output replaces standard output. Routes that share it write concurrently.
	Output io.Writer `yaml:"-"`
}

// New returns a sink that counts an event as delivered once it has been written.
func New(config Config) (relay.Sink, error) {
	format, err := wire.ParseFormat(wire.Keys{Format: config.Format, Converter: config.Converter, CloudEvents: config.CloudEvents}, wire.Envelope, wire.NoHeaders)
	if err != nil {
		return nil, err
	}
	if config.Output == nil {
		config.Output = os.Stdout
	}
	return &sink{format: format, output: config.Output, turn: make(chan struct{}, 1)}, nil
}

type sink struct {
	format wire.Format
	output io.Writer
	// turn is held by the one write under way, which can outlive its writer.
	turn chan struct{}
}

func (*sink) Features() relay.SinkFeatures { return relay.SinkFeatures{Stdout: true} }

func (s *sink) Connect(context.Context, relay.WriteOptions) (relay.Writer, error) {
	return &writer{sink: s}, nil
}

type writer struct {
	*sink
	// unfinished is a write that outlived its call. A write cannot be called
	// back, so the retry waits for it instead of printing the lines twice.
	unfinished *write
}

type write struct {
	events int
	done   chan error
}

func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: 1000, Bytes: 256 << 10, Serial: true}
}

func (w *writer) Lane(context.Context, *relay.Event) (relay.Lane, error) { return relay.Lane{}, nil }

var errBlocked = errors.New("whatever reads relay's output is not keeping up")

func (w *writer) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	results := make([]relay.Result, len(events))
	for written := 0; written < len(events); {
		count, err := w.write(ctx, events[written:])
		for i := written; i < len(events); i++ {
			results[i] = relay.ResultOf(err)
		}
		if err != nil {
			break
		}
		written += count
	}
	return results
}

// write prints some of the events and says how many.
func (w *writer) write(ctx context.Context, events []*relay.Event) (int, error) {
	if w.unfinished == nil {
		var lines []byte
		for _, event := range events {
			lines = append(append(lines, w.format.Body(event)...), '\n')
		}
		select {
		case w.turn <- struct{}{}:
		case <-ctx.Done():
			return 0, errBlocked
		}
		done := make(chan error, 1)
		w.unfinished = &write{events: len(events), done: done}
		go func() {
			err := panics.Catch(func() error {
				_, err := w.output.Write(lines)
				return err
			})
			<-w.turn
			done <- err
		}()
	}
	select {
	case err := <-w.unfinished.done:
		if err != nil {
			w.unfinished = nil
			return 0, fmt.Errorf("cannot write the output: %w", err)
		}
		// A retry may be shorter than the write, whose rest then answers the next call.
		count := min(w.unfinished.events, len(events))
		w.unfinished.done <- nil
		if w.unfinished.events -= count; w.unfinished.events == 0 {
			w.unfinished = nil
		}
		return count, nil
	case <-ctx.Done():
		return 0, errBlocked
	}
}

func (w *writer) Close() {}

// Features implements relay.Writer.
func (*writer) Features() relay.WriterFeatures {
	return relay.WriterFeatures{}
}
