package endpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/sink/internal/tlsx"
)

// resultOf quotes nothing of a reply but its status code, since a server may echo the URL or a credential.
func (a *Address) resultOf(reply *http.Response, now time.Time) relay.Result {
	status := reply.StatusCode
	if status/100 == 2 {
		return relay.Result{Outcome: relay.Accepted}
	}
	answered := fmt.Sprintf("%s answered %s", a, strings.TrimSpace(fmt.Sprint(status, " ", http.StatusText(status))))
	if wait, asked := retryAfter(reply.Header, now); asked && status >= http.StatusBadRequest {
		err := fmt.Errorf("%s, and asked for a wait of %s", answered, wait.Round(time.Second))
		return relay.Result{Outcome: relay.Throttled, Err: err, RetryAfter: wait}
	}
	outcome, fix := a.statusOutcome(status)
	atGateway := status == http.StatusBadGateway || status == http.StatusGatewayTimeout
	return relay.Result{Outcome: outcome, Err: fmt.Errorf("%s%s", answered, fix), TimedOut: atGateway}
}

func (a *Address) statusOutcome(status int) (_ relay.Outcome, fix string) {
	switch status {
	case http.StatusTooManyRequests:
		return relay.Throttled, ""
	case http.StatusRequestTimeout, http.StatusTooEarly, http.StatusConflict, http.StatusLocked:
		// A 409 is for an idempotency key whose first request is still being handled.
		return relay.Retry, ""
	case http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusRequestURITooLong,
		http.StatusUnprocessableEntity, http.StatusRequestHeaderFieldsTooLarge:
		return relay.Rejected, ""
	case http.StatusUnauthorized, http.StatusForbidden:
		return relay.Misconfigured, "; check secret and authorization, and this machine's clock"
	case http.StatusUnsupportedMediaType:
		return relay.Misconfigured, "; check format"
	case http.StatusNotFound, http.StatusGone:
		if a.templated {
			// The other URLs go on.
			return relay.Rejected, " at the URL that this event chose"
		}
	}
	switch status / 100 {
	case 3:
		return relay.Misconfigured, "; relay follows no redirect, so set url to the final address"
	case 4:
		return relay.Misconfigured, "; check url"
	}
	return relay.Retry, ""
}

// retryAfter reads a date by the server's own clock if the reply has that.
func retryAfter(header http.Header, now time.Time) (wait time.Duration, asked bool) {
	text := header.Get("Retry-After")
	if text != "" && strings.Trim(text, "0123456789") == "" {
		seconds, _ := strconv.ParseUint(text, 10, 64) // The greatest, if it is out of range.
		return time.Duration(min(seconds, math.MaxUint32)) * time.Second, true
	}
	until, err := http.ParseTime(text)
	if err != nil {
		return 0, false
	}
	if date, err := http.ParseTime(header.Get("Date")); err == nil {
		now = date
	}
	return max(0, until.Sub(now)), true
}

// explain passes on only errors that are known to quote nothing that the server sent.
func (a *Address) explain(ctx context.Context, err error) error {
	network, isNetwork := errors.AsType[*net.OpError](err)
	switch {
	case tlsx.Refused(err):
		return relay.Misconfigured.Wrap(fmt.Errorf("%s: %w; check url and tls", a, err))
	case ctx.Err() != nil:
		return fmt.Errorf("%s did not answer: %w", a, ctx.Err())
	case isNetwork:
		return fmt.Errorf("%s: %w", a, network)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("%s closed the connection without an answer", a)
	}
	return fmt.Errorf("%s: the connection ended without a valid HTTP reply", a)
}
