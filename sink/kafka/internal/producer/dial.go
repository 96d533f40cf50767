package producer

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/relay/relay/sink/internal/tlsx"
)

// dialer keeps a broker that does not answer from using up the timeout of a request that any broker can serve.
// The client alone would wait for the whole timeout, and tries each seed in turn even after the cluster has dropped it.
type dialer struct {
	// usual applies to most addresses, and brief to one that failed to answer within the last timeout.
	usual, brief dialAttempt
	timeout      time.Duration

	mutex       sync.Mutex
	silentUntil map[string]time.Time
}

// dialAttempt has a limit for connecting, and the same again for the reply to the first request, which is always ApiVersions.
type dialAttempt struct {
	dial  tlsx.DialFunc
	limit time.Duration
}

// newDialer takes a nil config for plain text.
func newDialer(timeout time.Duration, config *tls.Config, reload func() (*tls.Config, error)) *dialer {
	attempt := func(limit time.Duration) dialAttempt {
		plain := &net.Dialer{Timeout: min(limit, 5*time.Second)}
		if config != nil {
			return dialAttempt{tlsx.Dial(plain, config, reload), limit}
		}
		return dialAttempt{plain.DialContext, limit}
	}
	return &dialer{
		usual: attempt(max(timeout/3, time.Second)), brief: attempt(max(timeout/30, 100*time.Millisecond)),
		timeout: timeout, silentUntil: map[string]time.Time{},
	}
}

func (d *dialer) dial(ctx context.Context, network, address string) (net.Conn, error) {
	d.mutex.Lock()
	wasSilent := time.Now().Before(d.silentUntil[address])
	d.mutex.Unlock()
	// Only a usual attempt marks an address, so a broker that is merely far away gets the usual limit again.
	attempt, timedOut := d.brief, func() {}
	if !wasSilent {
		attempt, timedOut = d.usual, func() { d.markSilent(address) }
	}
	conn, err := attempt.dial(ctx, network, address)
	if err != nil {
		if ctx.Err() == nil && isTimeout(err) {
			timedOut()
		}
		return nil, err
	}
	return &newConn{Conn: conn, limit: attempt.limit, timedOut: timedOut}, nil
}

func (d *dialer) markSilent(address string) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	d.silentUntil[address] = time.Now().Add(d.timeout)
}

func isTimeout(err error) bool {
	cause, fromNetwork := errors.AsType[net.Error](err)
	return fromNetwork && cause.Timeout()
}

// newConn limits the wait for a connection's first reply. The client reads from one goroutine at a time.
type newConn struct {
	net.Conn
	limit    time.Duration
	timedOut func()
	read     bool
}

func (c *newConn) Read(reply []byte) (int, error) {
	if !c.read {
		c.read = true
		timer := time.AfterFunc(c.limit, func() {
			c.timedOut()
			_ = c.SetReadDeadline(time.Now()) // It fails only if the connection is closed, which also ends the read.
		})
		defer timer.Stop()
	}
	return c.Conn.Read(reply)
}
