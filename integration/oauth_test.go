package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/internal/testbed"
)

func TestOAuthLosesNothingAcrossExpiriesAnOutageAndARefusal(t *testing.T) {
	t.Parallel()
	broker, tokens := testbed.Own(testbed.StartOAuthKafka())(t), testbed.StartTokenServer(3*time.Second)
	t.Cleanup(tokens.Close)
	d, sink := newDeployment(t, testbed.SharedPostgres(t)), kafkaTopic(t, broker.Kafka, broker.OAuthAddress)
	sink.yaml += fmt.Sprintf(", timeout: 3s, backoff: {max: 500ms}, sasl: {mechanism: oauthbearer, token_url: %q, client_id: relay, client_secret: %s, "+
		"scopes: [kafka], extensions: {logicalCluster: lkc-1}}", tokens.URL, testbed.Password)
	d.configure(fmt.Sprintf("type: postgres-poll, url: %q", d.URL), sink)
	d.expect(0, "init")
	app, daemon := d.book(), d.daemon()

	// A token is replaced halfway through its life, so the first has expired when the fourth is issued.
	daemon.awaitMore(10)
	first := tokens.Issued.Load()
	testbed.Eventually(t, "the token is renewed three times", func() bool { return tokens.Issued.Load() >= first+3 })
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
	if d.audit(app, sink); strings.Contains(daemon.Log(), testbed.Password) || strings.Contains(daemon.Log(), testbed.TokenPrefix) {
		t.Error("the log has a secret")
	}
}
