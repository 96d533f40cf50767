// Package stdout prints events, one to a line.
package stdout

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/panics"
)

// Config configures the sink "stdout". A zero value means the default.
type Config struct {
	// Format is "envelope" (the default), "raw", "cloudevents" or "debezium". A raw
	// payload is printed byte for byte, so it may take several lines.
	format.Keys `yaml:",inline" relay:"headerless"`
	// Output replaces standard output. Routes that share it write concurrently.
	Output io.Writer `yaml:"-"`
}

// New returns a sink that counts an event as delivered once it has been written.
func New(config Config) (relay.Sink, error) {
	sinkFormat, err := format.New(config.Keys, format.NoHeaders)
	if err != nil {
		return nil, err
	}
	if config.Output == nil {
		config.Output = os.Stdout
	}
	return &sink{format: sinkFormat, output: config.Output, writing: make(chan struct{}, 1)}, nil
}

type sink struct {
	format format.Format
	output io.Writer
	// writing is a lock for the write in progress, which can outlive its writer. It is a channel so that a call can stop waiting.
	writing chan struct{}
}

func (s *sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{TypedChanges: s.format.NeedsTypedChanges(), Stdout: true}
}

func (s *sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	encoder, err := s.format.NewEncoder(ctx, options)
	if err != nil {
		return nil, err
	}
	return &writer{sink: s, encoder: encoder}, nil
}

type writer struct {
	sink    *sink
	encoder format.Encoder
	// unfinished is a write that outlived its call. A write cannot be
	// cancelled, so the retry waits for it instead of printing the lines twice.
	unfinished *write
}

type write struct {
	// events is how many of the write's events have not been reported yet.
	events int
	// err is set before done is closed.
	err  error
	done chan struct{}
}

func (*writer) Features() relay.WriterFeatures { return relay.WriterFeatures{} }

func (w *writer) Limits() relay.CallLimits {
	return relay.CallLimits{Events: 1000, Bytes: 256 << 10, Serial: true}
}

func (w *writer) Lane(context.Context, *relay.Event) (relay.Lane, error) { return relay.Lane{}, nil }

var errBlocked = errors.New("whatever reads relay's output is not keeping up")

func (w *writer) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	results := make([]relay.Result, len(events))
	for written := 0; written < len(events); {
		count, err := w.write(ctx, events[written:])
		result := relay.ResultOf(err)
		for i := written; i < len(events); i++ {
			results[i] = result
			if result.Outcome == relay.Rejected {
				result.Outcome = relay.Retry // Only the first event is at fault.
			}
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
		if err := w.startWrite(ctx, events); err != nil {
			return 0, err
		}
	}
	write := w.unfinished
	select {
	case <-write.done:
	case <-ctx.Done():
		return 0, errBlocked
	}
	if write.err != nil {
		w.unfinished = nil
		return 0, fmt.Errorf("cannot write the output: %w", write.err)
	}
	// A retry may be shorter than the write, whose rest then answers the next call.
	count := min(write.events, len(events))
	write.events -= count
	if write.events == 0 {
		w.unfinished = nil
	}
	return count, nil
}

// startWrite sets unfinished to a write of the events before the first one that cannot be encoded.
func (w *writer) startWrite(ctx context.Context, events []*relay.Event) error {
	var lines []byte
	started := &write{done: make(chan struct{})}
	for _, event := range events {
		message, err := w.encoder.Encode(ctx, event)
		if err != nil && started.events == 0 {
			return err
		}
		if err != nil {
			break // The next write begins with this event, and reports its error.
		}
		lines = append(append(lines, message.Body...), '\n')
		started.events++
	}
	select {
	case w.sink.writing <- struct{}{}:
	case <-ctx.Done():
		return errBlocked
	}
	w.unfinished = started
	go func() {
		started.err = panics.Catch(func() error {
			_, err := w.sink.output.Write(lines)
			return err
		})
		<-w.sink.writing
		close(started.done)
	}()
	return nil
}

func (w *writer) Close() {}
