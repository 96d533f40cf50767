package publisher

import (
	"cmp"
	"context"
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

// Destination is the subject, or empty if events choose it.
func (w *writer) Destination() string {
	if subject, fixed := w.Subject.Literal(); fixed {
		return subject
	}
	return ""
}

// Reread reads one subject, as one log, through a consumer of its own that it then deletes.
func (w *writer) Reread(ctx context.Context, subject string, visit func(relay.Receipt) error) (relay.Coverage, error) {
	if subject == sharedLane {
		return relay.Coverage{}, relay.Misconfigured.Wrap(fmt.Errorf("the events go to over %d subjects, which is more than one audit can read back", maxSubjects))
	}
	ctx, release := w.denials.watch(ctx, apiPrefix)
	defer release()
	stream, err := ask(ctx, w, func(ctx context.Context) (jetstream.Stream, error) { return w.streamOf(ctx, subject) })
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return relay.Coverage{}, nil // It holds nothing.
	} else if err != nil {
		return relay.Coverage{}, w.explain(subject, err)
	}
	before := stream.CachedInfo()
	if before.Config.Retention != jetstream.LimitsPolicy {
		// A reader here would be a consumer, and take messages from the real ones.
		return relay.Coverage{}, fmt.Errorf("stream %s drops each message once it is consumed, so it cannot be audited; that needs retention by limits", before.Config.Name)
	}
	if before.Config.SubjectTransform != nil {
		return relay.Coverage{}, fmt.Errorf("stream %s stores messages under other subjects than they were sent to, so it cannot be audited", before.Config.Name)
	}
	if err := w.visitUpTo(ctx, stream, subject, before.State.LastSeq, visit); err != nil {
		return relay.Coverage{}, err
	}
	// The stream went on dropping messages while it was read.
	after, err := ask(ctx, w, func(ctx context.Context) (*jetstream.StreamInfo, error) { return stream.Info(ctx) })
	if err != nil {
		return relay.Coverage{}, w.explain(subject, err)
	}
	return coverage(subject, after, w.conn.MaxPayload()+2*natssubject.MaxLength), nil
}

func ask[Reply any](ctx context.Context, w *writer, call func(context.Context) (Reply, error)) (Reply, error) {
	calling, cancel := context.WithTimeout(ctx, w.options.Timeout)
	defer cancel()
	reply, err := call(calling)
	return reply, causeOf(ctx, err)
}

func (w *writer) visitUpTo(ctx context.Context, stream jetstream.Stream, subject string, last uint64, visit func(relay.Receipt) error) error {
	consumer, err := ask(ctx, w, func(ctx context.Context) (jetstream.Consumer, error) {
		return stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
			Description: "relay verify", FilterSubject: subject, AckPolicy: jetstream.AckNonePolicy,
			// Where the id is in a header, no body has to travel.
			HeadersOnly: !w.Format.SelfContained(), MemoryStorage: true, Replicas: 1,
		})
	})
	if err != nil {
		return w.explain(subject, err)
	}
	created := consumer.CachedInfo()
	defer func() {
		// The server deletes an idle one anyway.
		_, _ = ask(context.WithoutCancel(ctx), w, func(ctx context.Context) (bool, error) { return true, stream.DeleteConsumer(ctx, created.Name) })
	}()
	if created.NumPending == 0 {
		return nil
	}
	messages, err := consumer.Messages(jetstream.PullMaxBytes(max(fetchBytes, 2*int(w.conn.MaxPayload()))))
	if err != nil {
		return w.explain(subject, err)
	}
	defer messages.Stop()
	for delivered := uint64(1); ; delivered++ {
		message, err := ask(ctx, w, func(ctx context.Context) (jetstream.Msg, error) { return messages.Next(jetstream.NextContext(ctx)) })
		if err != nil {
			// What was pending may have expired since.
			if now, infoErr := ask(ctx, w, consumer.Info); infoErr == nil && now.NumPending == 0 && now.Delivered.Consumer == delivered-1 {
				return nil
			}
			return w.explain(subject, err)
		}
		place, err := message.Metadata()
		switch {
		case err != nil:
			return w.explain(subject, err)
		case place.Sequence.Consumer != delivered:
			return fmt.Errorf("NATS subject %s: a message was lost on its way from the server; try again", subject)
		case place.Sequence.Stream > last:
			return nil
		}
		identity := format.Identify(headerOf(message.Headers()), message.Data())
		receipt := relay.Receipt{ID: identity.ID, Replayed: identity.Replay != "", Written: identity.Time, Log: subject, Offset: strconv.FormatUint(place.Sequence.Stream, 10)}
		if err := visit(receipt); err != nil || place.NumPending == 0 || place.Sequence.Stream == last {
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

// coverage excuses only what the stream's own limits can have dropped, and not what someone purged.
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
