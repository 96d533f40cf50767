// Package webhook posts each event to a URL, signed as Standard Webhooks specifies.
package webhook

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/internal/tlsx"
	"github.com/relay/relay/sink/webhook/internal/endpoint"
)

// Config configures the sink "webhook". A zero value means the default.
type Config struct {
	// URL is required. Its path and query may hold {aggregate_type}, {event_type} and {header.NAME},
	// whose values are percent-encoded. A user and password in it are sent as basic authentication.
	URL string `yaml:"url" relay:"url,login,template"`
	// Secret signs each request: "whsec_" and 24 to 64 bytes in base64, or "whsk_" and an Ed25519 private key.
	// List several to rotate them. By default requests are not signed.
	Secret []string `yaml:"secret"`
	// Authorization is a credential to send with each request, such as "Bearer TOKEN". By default there is none.
	Authorization string `yaml:"authorization" relay:"token"`
	// AuthorizationHeader is the header that carries it. The default is "Authorization".
	AuthorizationHeader string `yaml:"authorization_header"`
	format.Keys         `yaml:",inline"`
	// TLS changes how an https URL is reached. By default the system's roots are trusted.
	TLS *TLS `yaml:"tls"`
}

// TLS holds paths of PEM files. They are read again whenever the route
// reconnects, and the client's certificate at every handshake.
type TLS struct {
	// CAFile replaces the system's trusted roots.
	CAFile string `yaml:"ca_file"`
	// CertFile is the client's certificate, for mutual TLS. By default there is none.
	CertFile string `yaml:"cert_file"`
	// KeyFile is that certificate's unencrypted key.
	KeyFile string `yaml:"key_file"`
	// ServerName replaces the URL's host name when the server's certificate is checked.
	ServerName string `yaml:"server_name"`
}

// New returns the sink. It reads any TLS files, but does not connect.
func New(config Config) (relay.Sink, error) {
	address, err := endpoint.ParseAddress(config.URL)
	var errs []error
	var basic string
	if err != nil {
		errs = append(errs, &relay.ConfigError{Key: "url", Problem: err.Error()})
	} else {
		basic = address.BasicAuthentication
	}
	if err == nil && config.TLS != nil && !address.Secure() {
		errs = append(errs, &relay.ConfigError{Key: "tls", Problem: "has no use unless url starts with https://; change that, or remove this"})
	}
	sink := &endpoint.Sink{Address: address, TLS: (*tlsx.Files)(config.TLS)}
	for i, secret := range config.Secret {
		key, err := endpoint.ParseKey(secret)
		if err != nil {
			errs = append(errs, &relay.ConfigError{Key: "secret", Problem: fmt.Sprintf("entry %d is %v", i+1, err)})
		}
		sink.Keys = append(sink.Keys, key)
	}
	var formatErr, credentialErr error
	sink.Format, formatErr = format.New(config.Keys, format.HTTP)
	sink.Credentials, credentialErr = config.credentials(basic)
	_, tlsErr := sink.TLS.Load()
	if err := errors.Join(append(errs, formatErr, credentialErr, tlsErr)...); err != nil {
		return nil, err
	}
	return sink, nil
}

func (c Config) credentials(basic string) (headers []relay.Header, _ error) {
	const usual = "Authorization"
	name := cmp.Or(c.AuthorizationHeader, usual)
	var errs []error
	refuse := func(key, problem string) { errs = append(errs, &relay.ConfigError{Key: key, Problem: problem}) }
	if !endpoint.IsPrintable(c.Authorization) {
		refuse("authorization", "has a character that a header cannot hold; look for a line break at its end")
	}
	switch {
	case c.Authorization == "" && c.AuthorizationHeader != "":
		refuse("authorization_header", "has no use without authorization; set that, or remove this")
	case !endpoint.IsFreeHeader(name):
		refuse("authorization_header", "not a header's name, or one that HTTP or relay uses; give one like X-Api-Key")
	case basic != "" && c.Authorization != "" && strings.EqualFold(name, usual):
		refuse("authorization", "url has a user as well; remove one of the two")
	}
	if len(errs) > 0 {
		return nil, errors.Join(errs...)
	}
	if basic != "" {
		headers = append(headers, relay.Header{Name: usual, Value: basic})
	}
	if c.Authorization != "" {
		headers = append(headers, relay.Header{Name: name, Value: c.Authorization})
	}
	return headers, nil
}
