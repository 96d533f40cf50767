package kafka

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"regexp"
	"slices"

	"github.com/twmb/franz-go/pkg/sasl"
	bearer "github.com/twmb/franz-go/pkg/sasl/oauth"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/sink/kafka/internal/oauth"
	"github.com/relay/relay/sink/kafka/internal/producer"
)

const oauthBearer = "oauthbearer"

// OAuth is the client with which the mechanism "oauthbearer" gets its tokens.
type OAuth struct {
	// TokenURL is the token endpoint of the OAuth server. Required with "oauthbearer".
	TokenURL string `yaml:"token_url"`
	// ClientID is the OAuth client to log in as. Required with "oauthbearer".
	ClientID string `yaml:"client_id"`
	// ClientSecret is that client's secret. Take it from a variable or a file. Required with "oauthbearer".
	ClientSecret string `yaml:"client_secret"`
	// Scopes are the OAuth scopes to ask for. The default is none.
	Scopes []string `yaml:"scopes"`
	// Audience is sent to the OAuth server as the parameter "audience", which Auth0 needs. The default is none.
	Audience string `yaml:"audience"`
	// Extensions are SASL extensions that "oauthbearer" sends to the broker, such as Confluent Cloud's "logicalCluster" and
	// "identityPoolId". The default is none.
	Extensions map[string]string `yaml:"extensions"`
}

// What RFC 7628 allows in an extension.
var extensionName, extensionValue = regexp.MustCompile(`^[A-Za-z]+$`), regexp.MustCompile(`^[\x20-\x7e\t\r\n]+$`)

// check requires the keys of oauthbearer with that mechanism, and refuses them with any other.
func (o *OAuth) check(used bool) error {
	var errs []error
	refuse := func(key, problem string) { errs = append(errs, &relay.ConfigError{Key: key, Problem: problem}) }
	for _, key := range []struct {
		name          string
		set, required bool
	}{
		{"token_url", o.TokenURL != "", true}, {"client_id", o.ClientID != "", true}, {"client_secret", o.ClientSecret != "", true},
		{"scopes", len(o.Scopes) > 0, false}, {"audience", o.Audience != "", false}, {"extensions", len(o.Extensions) > 0, false},
	} {
		switch {
		case key.set && !used:
			refuse("sasl."+key.name, "only for the mechanism "+oauthBearer+"; remove it")
		case key.required && used && !key.set:
			refuse("sasl."+key.name, "required with the mechanism "+oauthBearer+"; add it under sasl")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(o.Extensions)) {
		if !extensionName.MatchString(name) || name == "auth" {
			refuse("sasl.extensions", "a name is not usable; use only letters, as in logicalCluster, and not the name auth")
		} else if !extensionValue.MatchString(o.Extensions[name]) {
			refuse("sasl.extensions."+name, "not usable; give a value of printable ASCII characters")
		}
	}
	_, err := awsx.CheckURL("sasl.token_url", o.TokenURL)
	return errors.Join(append(errs, err)...)
}

// mechanism starts with no token, so a route that connects again does not present one that the broker has refused.
func (o *OAuth) mechanism(files *TLS) (sasl.Mechanism, error) {
	address, _ := url.Parse(o.TokenURL) // New has checked it.
	roots, err := tokenServerRoots(files)
	if err != nil {
		return nil, relay.Misconfigured.Wrap(err)
	}
	client := oauth.Client{TokenURL: address, ID: o.ClientID, Secret: o.ClientSecret, Scopes: o.Scopes, Audience: o.Audience, Roots: roots}
	tokens := client.Tokens()
	return bearer.Oauth(func(ctx context.Context) (bearer.Auth, error) {
		token, err := tokens.Get(ctx)
		if err != nil {
			return bearer.Auth{}, producer.CannotLogIn(err)
		}
		return bearer.Auth{Token: token, Extensions: o.Extensions}, nil
	}), nil
}

// tokenServerRoots adds tls.ca_file to the system's roots. A private cluster may have a public token server, or a private one.
func tokenServerRoots(files *TLS) (*x509.CertPool, error) {
	if files == nil || files.CAFile == "" {
		return nil, nil
	}
	authorities, err := os.ReadFile(files.CAFile)
	if err != nil {
		return nil, fmt.Errorf("cannot read tls.ca_file: %w", err)
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	roots.AppendCertsFromPEM(authorities)
	return roots, nil
}
