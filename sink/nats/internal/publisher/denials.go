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

// apiPrefix begins every subject of JetStream's API, once any domain has been removed from the subject.
const apiPrefix = "$JS.API."

var (
	errMayNotPublish   = errors.New("the user may not publish to it")
	errMayNotUseAPI    = errors.New("the user may not publish to JetStream's API")
	errMayNotSubscribe = errors.New("the user may not subscribe to _INBOX.>, where acknowledgements arrive")
	deniedSubject      = regexp.MustCompile(`(?i)for publish to ("(?:[^"\\]|\\.)*")`)
	domainPrefix       = regexp.MustCompile(`^\$JS\.[^.]+\.API\.`)
)

// denials cancels the requests that lack a permission. The server never answers such a request.
// It sends an error on the connection instead, which names only the subject.
type denials struct {
	mutex   sync.Mutex
	waiting map[*context.CancelCauseFunc]string
	// repliesDenied is set once the connection's one subscription to replies has been refused.
	repliesDenied bool
}

// watch returns a context that ends, with the reason as its cause, if a request to the subject is denied.
func (d *denials) watch(ctx context.Context, subject string) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if d.waiting == nil {
		d.waiting = map[*context.CancelCauseFunc]string{}
	}
	d.waiting[&cancel] = subject
	if d.repliesDenied {
		cancel(errMayNotSubscribe)
	}
	return ctx, func() {
		d.mutex.Lock()
		defer d.mutex.Unlock()
		delete(d.waiting, &cancel)
		cancel(nil)
	}
}

// onError takes an error that the server sent outside any reply. The error may come late, or be for another
// goroutine's request, so it cancels only the requests to the subject that it names.
func (d *denials) onError(err error) {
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
	d.repliesDenied = d.repliesDenied || strings.Contains(err.Error(), "Violation for Subscription")
	for cancel, subject := range d.waiting {
		switch {
		case d.repliesDenied:
			(*cancel)(errMayNotSubscribe)
		case subject != withoutDomain:
		case strings.HasPrefix(subject, apiPrefix):
			(*cancel)(fmt.Errorf("%w at %s", errMayNotUseAPI, denied))
		default:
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
