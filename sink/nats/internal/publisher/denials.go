package publisher

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/nats-io/nats.go"
)

// apiPrefix stands for every subject of JetStream's API.
const apiPrefix = "$JS.API."

var (
	errMayNotPublish   = errors.New("the user may not publish to it")
	errMayNotAsk       = errors.New("the user may not publish to JetStream's API")
	errMayNotSubscribe = errors.New("the user may not subscribe to _INBOX.>, where acknowledgements arrive")
	deniedSubject      = regexp.MustCompile(`(?i)for publish to ("(?:[^"\\]|\\.)*")`)
	domainPrefix       = regexp.MustCompile(`^\$JS\.[^.]+\.API\.`)
)

// denials ends the waits that a missing permission has made hopeless.
// The server reports one apart from the request, which it never answers.
type denials struct {
	mutex   sync.Mutex
	waiting map[*context.CancelCauseFunc]string
	// deaf is set once the connection's one subscription to replies has been refused.
	deaf bool
}

// watch returns a context that ends, with the reason as its cause, if a request to the subject is denied.
func (d *denials) watch(ctx context.Context, subject string) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if d.waiting == nil {
		d.waiting = map[*context.CancelCauseFunc]string{}
	}
	if d.waiting[&cancel] = subject; d.deaf {
		cancel(errMayNotSubscribe)
	}
	return ctx, func() {
		d.mutex.Lock()
		defer d.mutex.Unlock()
		delete(d.waiting, &cancel)
		cancel(nil)
	}
}

// hear takes an error that the server sent outside any reply.
func (d *denials) hear(err error) {
	if !errors.Is(err, nats.ErrPermissionViolation) {
		return
	}
	var denied string
	if match := deniedSubject.FindStringSubmatch(err.Error()); match != nil {
		denied, _ = strconv.Unquote(match[1]) // Empty matches no wait, which then times out.
	}
	withoutDomain := domainPrefix.ReplaceAllLiteralString(denied, apiPrefix)
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.deaf = d.deaf || strings.Contains(err.Error(), "Violation for Subscription")
	for cancel, subject := range d.waiting {
		switch {
		case d.deaf:
			(*cancel)(errMayNotSubscribe)
		case subject == apiPrefix && strings.HasPrefix(withoutDomain, apiPrefix):
			(*cancel)(fmt.Errorf("%w at %s", errMayNotAsk, denied))
		case subject == withoutDomain:
			(*cancel)(errMayNotPublish)
		}
	}
}

// causeOf puts a denial in place of the cancellation that it caused.
func causeOf(ctx context.Context, err error) error {
	if cause := context.Cause(ctx); cause != nil && errors.Is(err, context.Canceled) {
		return cause
	}
	return err
}
