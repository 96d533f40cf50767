package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func TestOAuthLosesNothingAcrossExpiriesAnOutageAndARefusal(t *testing.T) {
	t.Parallel()
	broker, tokens := testbed.Own(testbed.StartOAuthKafka())(t), testbed.StartTokenServer(3*time.Second)
	t.Cleanup(tokens.Close)
	d, sink := newDeployment(t, testbed.SharedPostgres(t)), kafkaTopic(t, broker.Kafka, broker.OAuthAddress)
	configure := func(server *testbed.TokenServer, timeout string) {
		withLogin := sink
		withLogin.yaml += fmt.Sprintf(", timeout: %s, backoff: {max: 500ms}, sasl: {mechanism: oauthbearer, token_url: %q, client_id: relay, client_secret: %s, "+
			"scopes: [kafka], extensions: {logicalCluster: lkc-1}}", timeout, server.URL, testbed.Password)
		d.configure(fmt.Sprintf("type: postgres-poll, url: %q", d.URL), withLogin)
	}
	// init and the last drain exit at a failed login, and a new broker's first login can take seconds on a busy machine.
	lasting := testbed.StartTokenServer(time.Hour)
	t.Cleanup(lasting.Close)
	configure(lasting, "1m")
	d.expect(0, "init")
	configure(tokens, "3s")
	app, daemon := d.book(), d.daemon()

	// A token is replaced halfway through its life, so the first has expired when the fourth is issued.
	daemon.awaitMore(10)
	first := tokens.Issued.Load()
	testkit.Eventually(t, "the token is renewed three times", func() bool { return tokens.Issued.Load() >= first+3 })
	daemon.awaitMore(10)

	tokens.FailWith.Store(http.StatusServiceUnavailable)
	daemon.awaitLog("is unavailable (HTTP 503)")
	daemon.awaitMetric("relay_halted", equals(0))
	tokens.FailWith.Store(0)
	daemon.awaitMore(10)

	tokens.FailWith.Store(http.StatusUnauthorized)
	daemon.awaitLog("check sasl.client_id and sasl.client_secret")
	daemon.awaitMetric("relay_halted", equals(1))
	tokens.FailWith.Store(0)
	daemon.awaitMore(10)
	daemon.awaitMetric("relay_halted", equals(0))

	daemon.stopCleanly()
	configure(lasting, "1m")
	if d.audit(app, sink); strings.Contains(daemon.Log(), testbed.Password) || strings.Contains(daemon.Log(), testbed.TokenPrefix) {
		t.Error("the log has a secret")
	}
}
