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
	"github.com/relay/relay/sink/internal/late"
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
	// unfinished is a write that outlived its call. A write cannot be cancelled, so the next call waits for it.
	unfinished *write
	// printedLate has the events of such writes, so that their lines are not printed twice.
	printedLate late.Stored
}

type write struct {
	events int
	// keys is set if the write outlives its call.
	keys []late.Key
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
	printed, err := 0, w.awaitUnfinished(ctx)
	if err == nil {
		printed, err = w.printedLate.Publish(events, func(unprinted []*relay.Event) (int, error) { return w.print(ctx, unprinted) })
	}
	results := make([]relay.Result, len(events))
	result := relay.ResultOf(err)
	for i := range results {
		if i < printed {
			results[i].Outcome = relay.Accepted
			continue
		}
		results[i] = result
		if result.Outcome == relay.Rejected {
			result.Outcome = relay.Retry // Only the first event is at fault.
		}
	}
	return results
}

func (w *writer) awaitUnfinished(ctx context.Context) error {
	write := w.unfinished
	if write == nil {
		return nil
	}
	err := write.wait(ctx)
	if err == nil {
		w.printedLate.Add(write.keys)
	}
	if !errors.Is(err, errBlocked) {
		w.unfinished = nil
	}
	return err
}

// print returns how many events were printed, and why the next was not.
func (w *writer) print(ctx context.Context, events []*relay.Event) (printed int, _ error) {
	for printed < len(events) {
		write, err := w.startWrite(ctx, events[printed:])
		if err != nil {
			return printed, err
		}
		if err = write.wait(ctx); errors.Is(err, errBlocked) {
			write.keys = late.Keys(events[printed : printed+write.events])
			w.unfinished = write
		}
		if err != nil {
			return printed, err
		}
		printed += write.events
	}
	return printed, nil
}

func (w *write) wait(ctx context.Context) error {
	select {
	case <-w.done:
	case <-ctx.Done():
		return errBlocked
	}
	if w.err != nil {
		return fmt.Errorf("cannot write the output: %w", w.err)
	}
	return nil
}

// startWrite begins a write of the events before the first one that cannot be encoded.
func (w *writer) startWrite(ctx context.Context, events []*relay.Event) (*write, error) {
	var lines []byte
	started := &write{done: make(chan struct{})}
	for _, event := range events {
		message, err := w.encoder.Encode(ctx, event)
		if err != nil && started.events == 0 {
			return nil, err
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
		return nil, errBlocked
	}
	go func() {
		started.err = panics.Catch(func() error {
			_, err := w.sink.output.Write(lines)
			return err
		})
		<-w.sink.writing
		close(started.done)
	}()
	return started, nil
}

func (w *writer) Close() {}
