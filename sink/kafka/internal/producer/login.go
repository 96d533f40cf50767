package producer

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay"
)

var errLogin = errors.New("cannot log in")

// CannotLogIn is for a SASL mechanism that could not get its credential. The error keeps only err's text and outcome,
// so that neither the client nor explain takes another server's network error for the broker's.
func CannotLogIn(err error) error {
	return relay.ResultOf(err).Outcome.Wrap(fmt.Errorf("%w: %s", errLogin, err.Error()))
}

// loginWatch remembers that the latest login failed. The client retries a login for as long as it has
// records to send, so the failure would otherwise look like a slow broker.
type loginWatch struct{ failure atomic.Pointer[error] }

var _ kgo.HookBrokerConnect = (*loginWatch)(nil)

// OnBrokerConnect is called after a new connection's login.
func (l *loginWatch) OnBrokerConnect(_ kgo.BrokerMetadata, _ time.Duration, _ net.Conn, err error) {
	if errors.Is(err, errLogin) || errors.Is(err, kerr.SaslAuthenticationFailed) {
		l.failure.Store(&err)
	} else {
		l.failure.Store(nil)
	}
}

// cause replaces a timeout with the failed login behind it, if there is one.
func (l *loginWatch) cause(err error) error {
	if failure := l.failure.Load(); failure != nil && errors.Is(err, errNoAnswer) {
		return *failure
	}
	return err
}
