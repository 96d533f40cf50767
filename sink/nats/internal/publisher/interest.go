package publisher

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay/internal/natssubject"
)

// settingsMaxAge is how long a stream's subjects and retention are taken to stay the same.
const settingsMaxAge = 10 * time.Second

var errNoConsumer = errors.New("has interest retention and no consumer for this subject, so it would drop the event; " +
	"create a consumer, and relay sends the event")

// interest is what a writer remembers in order to check that a stream will keep a message.
//
// A stream with interest retention acknowledges and drops a message that no consumer's filter matches. The acknowledgement
// does not show that, and the stream then drops a second attempt as a duplicate. So the check must come before each call.
type interest struct {
	mayNotReadStreams, mayNotReadConsumers atomic.Bool

	mutex   sync.Mutex
	streams map[string]knownStream
	// consumers has, for each subject, the consumer that matched it last.
	consumers map[string]string
}

type knownStream struct {
	handle jetstream.Stream
	config jetstream.StreamConfig
	read   time.Time
}

// requireConsumer returns nil unless the subject's stream would drop a message, or might.
func (w *writer) requireConsumer(ctx context.Context, subject string) error {
	stream, known, due := w.interest.streamOf(subject)
	if w.interest.mayNotReadStreams.Load() || known && !due && stream.config.Retention != jetstream.InterestPolicy {
		return nil
	}
	return withinDeadline(ctx, func() error {
		if !known || due {
			return w.readStreamAndCheck(ctx, subject, stream)
		}
		return w.checkConsumers(ctx, subject, stream)
	})
}

// streamOf reports a stream's settings as due to one caller only, so that the other calls do not wait for them.
func (i *interest) streamOf(subject string) (_ knownStream, known, due bool) {
	i.mutex.Lock()
	defer i.mutex.Unlock()
	for name, stream := range i.streams {
		if anyMatches(stream.config.Subjects, subject) {
			due = time.Since(stream.read) > settingsMaxAge
			if due {
				stream.read = time.Now()
				i.streams[name] = stream
			}
			return stream, true, due
		}
	}
	return knownStream{}, false, false
}

func (i *interest) remember(stream jetstream.Stream) knownStream {
	i.mutex.Lock()
	defer i.mutex.Unlock()
	known := knownStream{handle: stream, config: stream.CachedInfo().Config, read: time.Now()}
	i.streams[known.config.Name] = known
	return known
}

func (i *interest) forget(stream string) {
	i.mutex.Lock()
	defer i.mutex.Unlock()
	delete(i.streams, stream)
}

// readStreamAndCheck reads the settings of the subject's stream. The earlier ones are zero if there are none.
func (w *writer) readStreamAndCheck(ctx context.Context, subject string, earlier knownStream) (err error) {
	name := earlier.config.Name
	if name == "" {
		name, err = w.streamName(ctx, subject)
	}
	var stream jetstream.Stream
	if err == nil {
		stream, err = w.readStream(ctx, name)
	}
	switch {
	case errors.Is(err, errMayNotUseAPI):
		w.interest.mayNotReadStreams.Store(true)
		w.warnOfUnknownStreams()
		return nil
	case errors.Is(err, jetstream.ErrStreamNotFound) && earlier.handle != nil:
		w.interest.forget(name)
		return w.readStreamAndCheck(ctx, subject, knownStream{})
	case errors.Is(err, jetstream.ErrStreamNotFound):
		return nil // The stream may be in another account or domain. If there is none, publishing fails.
	case err != nil:
		return err
	}
	return w.checkConsumers(ctx, subject, w.interest.remember(stream))
}

func (w *writer) checkConsumers(ctx context.Context, subject string, stream knownStream) error {
	if stream.config.Retention != jetstream.InterestPolicy {
		return nil
	}
	found, err := w.hasConsumer(ctx, subject, stream)
	if err == nil && found {
		return nil
	}
	// The next attempt reads the settings again, in case the operator changes those instead.
	w.interest.forget(stream.config.Name)
	if err != nil {
		return err
	}
	return fmt.Errorf("stream %s %w", stream.config.Name, errNoConsumer)
}

func (w *writer) hasConsumer(ctx context.Context, subject string, stream knownStream) (bool, error) {
	name := stream.config.Name
	if !w.interest.mayNotReadConsumers.Load() {
		found, err := w.findConsumer(ctx, subject, stream)
		if !errors.Is(err, errMayNotUseAPI) {
			return found, err
		}
		w.interest.mayNotReadConsumers.Store(true)
		w.options.Warn("unknown_stream_settings", fmt.Sprintf("may not read the consumers of stream %s, "+
			"which drops an event that none of their filters matches; "+
			"allow publishing to $JS.API.CONSUMER.LIST.%[1]s and $JS.API.CONSUMER.INFO.%[1]s.*", name))
	}
	current, err := w.readStream(ctx, name)
	return err == nil && current.CachedInfo().State.Consumers > 0, err
}

// findConsumer lists the stream's consumers only if the one that matched last no longer does.
func (w *writer) findConsumer(ctx context.Context, subject string, stream knownStream) (bool, error) {
	name, stored := stream.config.Name, natssubject.Stored(subject, stream.config.SubjectTransform)
	w.interest.mutex.Lock()
	last := w.interest.consumers[subject]
	w.interest.mutex.Unlock()
	if last != "" {
		info, err := callAPI(ctx, w, "CONSUMER.INFO."+name+"."+last, func(ctx context.Context) (*jetstream.ConsumerInfo, error) {
			return consumerInfo(ctx, stream.handle, last)
		})
		if err == nil && consumes(info.Config, stored) {
			return true, nil
		}
		if errors.Is(err, errMayNotUseAPI) {
			return false, err
		}
	}
	match, err := callAPI(ctx, w, "CONSUMER.LIST."+name, func(ctx context.Context) (match string, _ error) {
		list := stream.handle.ListConsumers(ctx)
		for info := range list.Info() {
			if match == "" && consumes(info.Config, stored) {
				match = info.Name
			}
		}
		return match, list.Err()
	})
	w.interest.mutex.Lock()
	defer w.interest.mutex.Unlock()
	if len(w.interest.consumers) == maxSubjects {
		clear(w.interest.consumers)
	}
	w.interest.consumers[subject] = match
	return match != "", err
}

// consumerInfo hides that the client has one call for pull consumers and another for push consumers.
func consumerInfo(ctx context.Context, stream jetstream.Stream, name string) (*jetstream.ConsumerInfo, error) {
	pull, err := stream.Consumer(ctx, name)
	if err == nil {
		return pull.CachedInfo(), nil
	}
	if !errors.Is(err, jetstream.ErrNotPullConsumer) {
		return nil, err
	}
	push, err := stream.PushConsumer(ctx, name)
	if err != nil {
		return nil, err
	}
	return push.CachedInfo(), nil
}

func consumes(consumer jetstream.ConsumerConfig, subject string) bool {
	if consumer.FilterSubject != "" {
		return natssubject.Overlap(consumer.FilterSubject, subject)
	}
	return len(consumer.FilterSubjects) == 0 || anyMatches(consumer.FilterSubjects, subject)
}

func anyMatches(filters []string, subject string) bool {
	return slices.ContainsFunc(filters, func(filter string) bool { return natssubject.Overlap(filter, subject) })
}
