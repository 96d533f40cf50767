// Package nats publishes events to NATS JetStream, which drops repeats by their Nats-Msg-Id.
package nats

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/natssubject"
	"github.com/relay/relay/sink/internal/tlsx"
	"github.com/relay/relay/sink/nats/internal/publisher"
)

// Config configures the sink "nats". A zero value means the default.
type Config struct {
	// URL is required: one or more servers, like nats://localhost:4222. The scheme may also be tls, ws or
	// wss, and "user:password@" or "token@" may come before the host.
	URL []string `yaml:"url" relay:"server,login"`
	// Subject is a subject on which a JetStream stream listens. It may hold {aggregate_type}, {event_type} and {header.NAME}.
	// Required.
	Subject string `yaml:"subject" relay:"destination,label,template"`
	// Domain is the JetStream domain of the stream, if url names a leaf node of another domain. The default is the server's own.
	Domain string `yaml:"domain"`
	// CredentialsFile is the path of a .creds file, with a user's JWT and seed. By default there is none.
	CredentialsFile string `yaml:"credentials_file" relay:"user"`
	format.Keys     `yaml:",inline"`
	// TLS turns on TLS. By default it is used if the URL or the server asks for it.
	TLS *TLS `yaml:"tls"`
}

// TLS holds paths of PEM files. They are read again whenever the route reconnects.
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

// New returns the sink. It reads any TLS and credentials files, but does not connect.
func New(config Config) (relay.Sink, error) {
	sink := &publisher.Sink{Domain: config.Domain, CredentialsFile: config.CredentialsFile, TLS: (*tlsx.Files)(config.TLS)}
	var serversErr, subjectErr, formatErr error
	sink.Servers, serversErr = parseServers(config.URL)
	sink.Subject, subjectErr = parseSubject(config.Subject)
	sink.Format, formatErr = format.New(config.Keys, format.NATS)
	_, securityErr := sink.Security()
	if err := errors.Join(serversErr, subjectErr, checkDomain(config.Domain), formatErr, securityErr); err != nil {
		return nil, err
	}
	return sink, nil
}

// parseServers quotes nothing in an error, since a URL may hold a password.
func parseServers(addresses []string) (servers []*url.URL, _ error) {
	if len(addresses) == 0 {
		return nil, &relay.ConfigError{Key: "url", Problem: "required; give at least one server, like nats://localhost:4222"}
	}
	for i, address := range addresses {
		server, err := url.Parse(address)
		if err == nil {
			_, err = strconv.ParseUint(cmp.Or(server.Port(), "4222"), 10, 16)
		}
		if err != nil || !slices.Contains([]string{"nats", "tls", "ws", "wss"}, server.Scheme) || server.Hostname() == "" ||
			strings.Trim(server.Path, "/") != "" || strings.ContainsAny(address, "?#,") {
			return nil, &relay.ConfigError{Key: "url", Problem: fmt.Sprintf(
				"entry %d is not a server; "+
					"write it like nats://user:password@localhost:4222, with any , / ? # or %% in the password percent-encoded", i+1)}
		}
		servers = append(servers, server)
		if strings.HasPrefix(server.Scheme, "ws") != strings.HasPrefix(servers[0].Scheme, "ws") {
			return nil, &relay.ConfigError{Key: "url", Problem: "mixes WebSocket servers with others; use one kind"}
		}
	}
	return servers, nil
}

func checkDomain(domain string) error {
	if strings.ContainsAny(domain, ".*>") || strings.ContainsFunc(domain, unicode.IsSpace) {
		return &relay.ConfigError{Key: "domain", Problem: "not a domain's name, which has no dot, wildcard or space; " +
			"give the value of jetstream.domain in the server's config, like hub"}
	}
	return nil
}

func parseSubject(text string) (format.Template, error) {
	if text == "" {
		return nil, &relay.ConfigError{Key: "subject", Problem: `required; give a subject, or a template like "events.{aggregate_type}"`}
	}
	template, err := format.ParseTemplate(text)
	if err == nil {
		err = natssubject.Check(template.Sample("x"))
	}
	if err != nil {
		return nil, &relay.ConfigError{Key: "subject", Problem: err.Error()}
	}
	return template, nil
}
