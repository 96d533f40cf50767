package webhook_test

import (
	"crypto/tls"
	"net/http"
	"os"
	"sync/atomic"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/webhook"
)

func TestANewConnectionTrustsTheRootsNowInTheFile(t *testing.T) {
	receiver, first, second := hooktest.New(t), testbed.NewCertificate(t), testbed.NewCertificate(t)
	var identity atomic.Pointer[tls.Certificate]
	identity.Store(&first.Pair)
	receiver.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{Certificates: []tls.Certificate{*identity.Load()}}, nil
	}}
	receiver.StartTLS()
	receiver.Fail(func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("Connection", "close")
		return false
	})
	driver := sinkdriver.Connect(t, newSink(t, receiver, webhook.Config{TLS: &webhook.TLS{CAFile: first.CertFile}}))
	driver.Expect("accepted", sinkdriver.Events("a")...)

	identity.Store(&second.Pair)
	driver.Expect("misconfigured", sinkdriver.Events("b")...)
	testkit.Check(t, os.Rename(second.CertFile, first.CertFile))
	driver.Expect("accepted", sinkdriver.Events("c")...)
	testkit.Check(t, os.Remove(first.CertFile))
	driver.Expect("accepted", sinkdriver.Events("d")...)
}
