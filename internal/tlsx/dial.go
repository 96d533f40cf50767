package tlsx

import (
	"context"
	"crypto/tls"
	"net"
	"sync/atomic"
)

// Dial returns a function that makes TLS connections, and calls load for each, so that it trusts the roots that are
// in the file just now. While load fails, as it does when a file is being replaced, the last good config stays.
func Dial(plain *net.Dialer, first *tls.Config, load func() (*tls.Config, error), protocols ...string) func(context.Context, string, string) (net.Conn, error) {
	var last atomic.Pointer[tls.Config]
	last.Store(first.Clone())
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		if loaded, err := load(); err == nil {
			last.Store(loaded)
		}
		config := last.Load().Clone()
		config.NextProtos = protocols
		return (&tls.Dialer{NetDialer: plain, Config: config}).DialContext(ctx, network, address)
	}
}
