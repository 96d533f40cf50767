package kafka_test

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/sink/kafka"
)

// oauthTopic is on a broker that takes any login, and hands it to the test.
func oauthTopic(t *testing.T, tokenURL string, options ...kfake.Opt) (*topic, <-chan string) {
	p, logins := securedTopic(t, options...), make(chan string, 100)
	p.broker.Fake.Control(func(request kmsg.Request) (kmsg.Response, error, bool) {
		p.broker.Fake.KeepControl()
		switch reply := request.ResponseKind().(type) {
		case *kmsg.SASLHandshakeResponse:
			return reply, nil, true
		case *kmsg.SASLAuthenticateResponse:
			login, _ := request.(*kmsg.SASLAuthenticateRequest)
			logins <- string(login.SASLAuthBytes)
			return reply, nil, true
		}
		return nil, nil, false
	})
	p.config.SASL = &kafka.SASL{Mechanism: "OAUTHBEARER", OAuth: &kafka.OAuth{TokenURL: tokenURL, ClientID: "relay", ClientSecret: testbed.Password}}
	return p, logins
}

func TestOAuthSendsOneTokenAndTheExtensionsOnEveryConnection(t *testing.T) {
	tokens := testbed.StartTokenServer(time.Hour)
	defer tokens.Close()
	p, logins := oauthTopic(t, tokens.URL)
	p.config.SASL.OAuth.Extensions = map[string]string{"logicalCluster": "lkc-1", "identityPoolId": "pool-2"}
	p.connect().Expect("accepted", sinkdriver.Events("a")...)
	if len(logins) < 2 || tokens.Issued.Load() != 1 {
		t.Fatalf("%d logins took %d tokens", len(logins), tokens.Issued.Load())
	}
	if login := <-logins; !strings.HasPrefix(login, "n,,\x01auth=Bearer "+testbed.TokenPrefix) ||
		!strings.HasSuffix(login, "\x01identityPoolId=pool-2\x01logicalCluster=lkc-1\x01\x01") {
		t.Errorf("%q", login)
	}
}

func TestOAuthServerWithAPrivateAuthorityThatTakesTheSecretInTheBody(t *testing.T) {
	identity := testbed.NewCertificate(t)
	tokens := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.PostFormValue("client_secret") != testbed.Password || r.PostFormValue("scope") != "a b" || r.PostFormValue("audience") != "kafka" {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"access_token":"opaque"}`)
	}))
	tokens.TLS = &tls.Config{Certificates: []tls.Certificate{identity.Pair}, MinVersion: tls.VersionTLS12}
	tokens.StartTLS()
	defer tokens.Close()
	p, _ := oauthTopic(t, tokens.URL)
	p.config.SASL.OAuth.Scopes, p.config.SASL.OAuth.Audience = []string{"a", "b"}, "kafka"
	if err := p.expectRefusal("tls.ca_file"); relay.ResultOf(err).Outcome != relay.Misconfigured {
		t.Error(err)
	}
	p, _ = oauthTopic(t, tokens.URL, kfake.TLS(tokens.TLS))
	p.config.SASL.OAuth.Scopes, p.config.SASL.OAuth.Audience, p.config.TLS = []string{"a", "b"}, "kafka", &kafka.TLS{CAFile: identity.CertFile}
	p.connect().Expect("accepted", sinkdriver.Events("a")...)
}

func TestTokenServerFaultsAreClassifiedAndShowNoSecret(t *testing.T) {
	reply := func(status int, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(status)
			fmt.Fprintf(w, body, testbed.Password)
		}
	}
	for _, c := range []struct {
		says    string
		outcome relay.Outcome
		server  http.HandlerFunc
	}{
		{"cannot be reached", relay.Retry, nil},
		{"is unavailable (HTTP 503)", relay.Retry, reply(503, "%s")},
		{"is unavailable (HTTP 429)", relay.Retry, reply(429, "%s")},
		{"did not send a complete reply", relay.Retry, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }},
		{"sasl.client_secret", relay.Misconfigured, reply(401, `{"error":"invalid_client","error_description":%q}`)},
		{"check sasl.scopes", relay.Misconfigured, reply(400, `{"error":"invalid_scope","error_uri":%q}`)},
		{"refused the client (HTTP 403)", relay.Misconfigured, reply(403, `{"error":%q}`)},
		{"redirect", relay.Misconfigured, reply(307, "%s")},
		{"no access token", relay.Misconfigured, reply(200, `{"token":%q}`)},
	} {
		t.Run(c.says, func(t *testing.T) {
			tokens := httptest.NewServer(c.server)
			defer tokens.Close()
			p, _ := oauthTopic(t, tokens.URL+"/token?key="+testbed.Password)
			if c.server == nil {
				p.config.SASL.OAuth.TokenURL = "http://" + testbed.Loopback(testbed.FreePort()) + "/token?key=" + testbed.Password
			}
			if err := p.expectRefusal(c.says); relay.ResultOf(err).Outcome != c.outcome || strings.Contains(err.Error(), testbed.Password) {
				t.Errorf("%s: %v", relay.ResultOf(err).Outcome, err)
			}
		})
	}
}

func TestOAuthKeysAreChecked(t *testing.T) {
	for want, change := range map[string]func(*kafka.SASL){
		"sasl.token_url: required":       func(s *kafka.SASL) { s.OAuth.TokenURL = "" },
		"sasl.token_url: not usable":     func(s *kafka.SASL) { s.OAuth.TokenURL = "login/token" },
		"sasl.client_secret: required":   func(s *kafka.SASL) { s.OAuth.ClientSecret = "" },
		"remove username and password":   func(s *kafka.SASL) { s.Username = "relay" },
		"sasl.extensions: a name":        func(s *kafka.SASL) { s.OAuth.Extensions = map[string]string{"auth": "x"} },
		"sasl.extensions.a: not usable":  func(s *kafka.SASL) { s.OAuth.Extensions = map[string]string{"a": "\x01"} },
		"only for the mechanism oauthbe": func(s *kafka.SASL) { s.Mechanism, s.Username, s.Password = "plain", "a", "b" },
	} {
		login := &kafka.SASL{Mechanism: "oauthbearer", OAuth: &kafka.OAuth{TokenURL: "http://127.0.0.1:1/token", ClientID: "a", ClientSecret: "b"}}
		change(login)
		if _, err := kafka.New(kafka.Config{Brokers: []string{"127.0.0.1:1"}, Topic: "a", SASL: login}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
