package producer

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// anyBroker sends a request that changes nothing, and that every broker can answer. If one broker does not, it asks the next.
// The cluster goes on listing a dead broker for some seconds, and for good if only relay cannot reach it.
type anyBroker struct{ client *kgo.Client }

// Request implements kmsg.Requestor. The client takes its brokers in turn.
func (a anyBroker) Request(ctx context.Context, request kmsg.Request) (kmsg.Response, error) {
	others := len(a.client.DiscoveredBrokers())
	if others <= 1 {
		return a.client.Request(ctx, request)
	}
	for range others {
		reply, err := a.try(ctx, request)
		if _, refused := errors.AsType[*kerr.Error](err); err == nil || refused || ctx.Err() != nil {
			return reply, err
		}
	}
	return a.client.Request(ctx, request)
}

// try leaves two thirds of the time for other brokers.
func (a anyBroker) try(ctx context.Context, request kmsg.Request) (kmsg.Response, error) {
	if deadline, limited := ctx.Deadline(); limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/3)
		defer cancel()
	}
	return a.client.Request(ctx, request)
}
