package publisher

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/natssubject"
)

// fetchBytes bounds the messages that wait to be visited.
const fetchBytes = 8 << 20

// reread reads one subject, as one log, through a consumer of its own that it then deletes.
func (w *writer) reread(ctx context.Context, subject string, visit func(relay.Receipt) error) (relay.Coverage, error) {
	if subject == sharedLane {
		err := fmt.Errorf("the events go to over %d subjects, which is more than one audit can read back", maxSubjects)
		return relay.Coverage{}, relay.Misconfigured.Wrap(err)
	}
	finding, cancel := context.WithTimeout(ctx, w.options.Timeout)
	defer cancel()
	stream, err := w.streamOf(finding, subject)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return relay.Coverage{}, nil // Nothing is stored.
	}
	if err != nil {
		return relay.Coverage{}, w.explain(subject, err)
	}
	before := stream.CachedInfo()
	name := before.Config.Name
	if before.Config.Retention != jetstream.LimitsPolicy {
		// A reader here would be a consumer, and take messages from the real ones.
		return relay.Coverage{}, fmt.Errorf("stream %s drops each message once it is consumed, so it cannot be audited; "+
			"that needs retention by limits", name)
	}
	if before.Config.SubjectTransform != nil {
		return relay.Coverage{}, fmt.Errorf("stream %s stores messages under other subjects than they were sent to, so it cannot be audited", name)
	}
	if err := w.visitStream(ctx, stream, subject, visit); err != nil {
		return relay.Coverage{}, err
	}
	// The stream went on dropping messages while it was read.
	after, err := callWithTimeout(ctx, w, "STREAM.INFO."+name, func(ctx context.Context) (*jetstream.StreamInfo, error) {
		return stream.Info(ctx)
	})
	if err != nil {
		return relay.Coverage{}, w.explain(subject, err)
	}
	return coverage(subject, after, w.conn.MaxPayload()+2*natssubject.MaxLength), nil
}

// callWithTimeout is callAPI for a context that has no deadline.
func callWithTimeout[Reply any](ctx context.Context, w *writer, subject string, call func(context.Context) (Reply, error)) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, w.options.Timeout)
	defer cancel()
	return callAPI(ctx, w, subject, call)
}

// visitStream visits the subject's messages up to the last one in the stream's cached state.
func (w *writer) visitStream(ctx context.Context, stream jetstream.Stream, subject string, visit func(relay.Receipt) error) error {
	config := jetstream.ConsumerConfig{
		// The name is chosen here because it is part of the API's subjects.
		Name: rand.Text(), Description: "relay verify", FilterSubject: subject, AckPolicy: jetstream.AckNonePolicy,
		// Where the id is in a header, no body has to travel.
		HeadersOnly: !w.sink.Format.SelfContained(), MemoryStorage: true, Replicas: 1,
	}
	path := stream.CachedInfo().Config.Name + "." + config.Name
	consumer, err := callWithTimeout(ctx, w, "CONSUMER.CREATE."+path+"."+subject, func(ctx context.Context) (jetstream.Consumer, error) {
		return stream.CreateConsumer(ctx, config)
	})
	if err != nil {
		return w.explain(subject, err)
	}
	defer func() {
		// If this fails, the server deletes the consumer once it is idle.
		_, _ = callWithTimeout(context.WithoutCancel(ctx), w, "CONSUMER.DELETE."+path, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, stream.DeleteConsumer(ctx, config.Name)
		})
	}()
	if consumer.CachedInfo().NumPending == 0 {
		return nil
	}
	return w.pull(ctx, consumer, path, stream.CachedInfo().State.LastSeq, visit)
}

// pull visits the messages of a consumer, whose path is "STREAM.CONSUMER", up to the stream's sequence number last.
func (w *writer) pull(ctx context.Context, consumer jetstream.Consumer, path string, last uint64, visit func(relay.Receipt) error) error {
	subject := consumer.CachedInfo().Config.FilterSubject
	ctx, release := w.denials.watch(ctx, apiPrefix+"CONSUMER.MSG.NEXT."+path)
	defer release()
	messages, err := consumer.Messages(jetstream.PullMaxBytes(max(fetchBytes, 2*int(w.conn.MaxPayload()))))
	if err != nil {
		return w.explain(subject, err)
	}
	defer messages.Stop()
	for delivered := uint64(0); ; delivered++ {
		waiting, cancel := context.WithTimeout(ctx, w.options.Timeout)
		message, err := messages.Next(jetstream.NextContext(waiting))
		cancel()
		if err != nil {
			// The messages that were pending may have expired since.
			now, infoErr := callWithTimeout(ctx, w, "CONSUMER.INFO."+path, consumer.Info)
			if infoErr == nil && now.NumPending == 0 && now.Delivered.Consumer == delivered {
				return nil
			}
			return w.explain(subject, causeOf(ctx, err))
		}
		place, err := message.Metadata()
		switch {
		case err != nil:
			return w.explain(subject, err)
		case place.Sequence.Consumer != delivered+1:
			return fmt.Errorf("NATS subject %s: a message was lost on its way from the server; try again", subject)
		case place.Sequence.Stream > last:
			return nil
		}
		identity := format.Identify(headerOf(message.Headers()), message.Data())
		err = visit(identity.Receipt(subject, strconv.FormatUint(place.Sequence.Stream, 10)))
		if err != nil || place.NumPending == 0 || place.Sequence.Stream == last {
			return err
		}
	}
}

// headerOf finds the packed headers too.
func headerOf(headers nats.Header) func(name string) string {
	var packed map[string]string
	if text := headers.Get(packedHeader); text != "" {
		_ = json.Unmarshal([]byte(text), &packed) // Another publisher's may be anything.
	}
	return func(name string) string { return cmp.Or(headers.Get(name), packed[name]) }
}

// coverage lists only what the stream's own limits can have dropped, and not what someone purged.
func coverage(subject string, info *jetstream.StreamInfo, largestMessage int64) (covered relay.Coverage) {
	config, state := info.Config, info.State
	if config.MaxMsgsPerSubject > 0 && !config.DiscardNewPerSubject {
		covered.Compacted = fmt.Sprintf("stream %s keeps only the last %d messages of each subject", config.Name, config.MaxMsgsPerSubject)
	}
	// A stream that drops by size is never short of its limit by more than one message.
	full := config.Discard == jetstream.DiscardOld &&
		(config.MaxMsgs > 0 && int64(state.Msgs) >= config.MaxMsgs || config.MaxBytes > 0 && int64(state.Bytes)+largestMessage >= config.MaxBytes)
	if state.FirstSeq <= 1 || !full && config.MaxAge == 0 {
		return covered
	}
	since := info.TimeStamp.Add(-config.MaxAge)
	if full && state.Msgs > 0 {
		since = state.FirstTime
	}
	covered.Since = map[relay.Lane]time.Time{{Destination: subject}: since}
	return covered
}
