// Package oauth gets access tokens with OAuth's client credentials grant.
//
// Its errors quote neither the server's reply nor the URL's path and query, since those can hold a secret.
package oauth

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/expiring"
)

const (
	// requestTimeout is below a sink's default timeout, so that the route's error names the token server.
	requestTimeout = 8 * time.Second
	// unknownLife is for a token that comes without expires_in. Logins that happen together share it.
	unknownLife = 2 * time.Second
)

// Client is an OAuth client and its token server.
type Client struct {
	TokenURL   *url.URL
	ID, Secret string
	Scopes     []string
	Audience   string
	// Roots are the authorities that may sign the server's certificate. Nil means the system's.
	Roots *x509.CertPool
}

// Tokens returns an empty cache, which asks the server when a token is first needed.
func (c Client) Tokens() *expiring.Cache[string] {
	// Servers differ in where they take the secret. The library's own detection also tries the second
	// place after an outage, and could then report a refusal for it.
	styles := []oauth2.AuthStyle{oauth2.AuthStyleInHeader, oauth2.AuthStyleInParams}
	return expiring.New(func(ctx context.Context) (string, time.Time, error) {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		token, err := c.request(ctx, styles[0])
		if relay.ResultOf(err).Outcome == relay.Misconfigured {
			refusal := err
			if token, err = c.request(ctx, styles[1]); err == nil {
				slices.Reverse(styles)
			} else if relay.ResultOf(err).Outcome == relay.Misconfigured {
				err = refusal
			}
		}
		if err != nil {
			return "", time.Time{}, err
		}
		return token.AccessToken, cmp.Or(token.Expiry, time.Now().Add(unknownLife)), nil
	})
}

func (c Client) request(ctx context.Context, style oauth2.AuthStyle) (*oauth2.Token, error) {
	config := clientcredentials.Config{
		ClientID: c.ID, ClientSecret: c.Secret, TokenURL: c.TokenURL.String(), Scopes: c.Scopes, AuthStyle: style,
	}
	if c.Audience != "" {
		config.EndpointParams = url.Values{"audience": {c.Audience}}
	}
	client := &http.Client{
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true,
			TLSClientConfig: &tls.Config{RootCAs: c.Roots, MinVersion: tls.VersionTLS12},
		},
		// A redirect would take the secret to a server that the config does not name.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	token, err := config.Token(context.WithValue(ctx, oauth2.HTTPClient, client))
	if err != nil {
		outcome, problem := classify(err)
		return nil, outcome.Wrap(fmt.Errorf("the token server at %s %s", c.TokenURL.Host, problem))
	}
	return token, nil
}

// classify tells an outage from a wrong setting. The text continues a sentence about the token server.
func classify(err error) (relay.Outcome, string) {
	if reply, answered := errors.AsType[*oauth2.RetrieveError](err); answered {
		return classifyReply(reply.Response.StatusCode, reply.ErrorCode)
	}
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return relay.Misconfigured, fmt.Sprintf("is not trusted: %v; "+
			"check sasl.token_url, or add the server's authority to tls.ca_file", untrusted.Err)
	}
	if socket, ok := errors.AsType[*net.OpError](err); ok {
		return relay.Retry, fmt.Sprintf("cannot be reached: %v", socket)
	}
	_, broke := errors.AsType[*url.Error](err)
	switch {
	case errors.Is(err, http.ErrSchemeMismatch):
		return relay.Misconfigured, "does not speak TLS; check sasl.token_url"
	case errors.Is(err, context.DeadlineExceeded):
		return relay.Retry, fmt.Sprintf("did not answer within %s", requestTimeout)
	case broke, strings.Contains(err.Error(), "cannot fetch token"):
		return relay.Retry, "did not send a complete reply"
	}
	return relay.Misconfigured, "sent a reply with no access token; check that sasl.token_url is its token endpoint"
}

// fixes has the error codes of RFC 6749 that blame the request. Errors show no other code.
var fixes = map[string]string{
	"invalid_client":         "check sasl.client_id and sasl.client_secret",
	"invalid_grant":          "check sasl.client_id and sasl.client_secret",
	"invalid_scope":          "check sasl.scopes",
	"invalid_request":        "check sasl.token_url, sasl.scopes and sasl.audience",
	"access_denied":          "check sasl.client_id, sasl.client_secret and sasl.audience",
	"unauthorized_client":    "check sasl.client_id and sasl.client_secret, and allow the client the grant client_credentials",
	"unsupported_grant_type": "allow the client the grant client_credentials",
}

func classifyReply(status int, code string) (relay.Outcome, string) {
	switch {
	case status >= 500, status == http.StatusRequestTimeout, status == http.StatusTooManyRequests,
		code == "temporarily_unavailable", code == "server_error":
		return relay.Retry, fmt.Sprintf("is unavailable (HTTP %d)", status)
	case fixes[code] != "":
		return relay.Misconfigured, fmt.Sprintf("refused the client (HTTP %d, %s); %s", status, code, fixes[code])
	case status >= 300 && status < 400:
		return relay.Misconfigured, fmt.Sprintf("sent a redirect (HTTP %d), which relay does not follow; "+
			"set sasl.token_url to the final address", status)
	}
	return relay.Misconfigured, fmt.Sprintf("refused the client (HTTP %d); check sasl.token_url, sasl.client_id and sasl.client_secret", status)
}
