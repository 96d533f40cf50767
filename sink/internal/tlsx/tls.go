// Package tlsx reads the key "tls" that sinks share.
package tlsx

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io/fs"
	"net"
	"os"
	"strings"
	"sync/atomic"

	"github.com/relay/relay"
)

// Files has the fields of each sink's own TLS type, which converts to it.
type Files struct {
	CAFile, CertFile, KeyFile, ServerName string
}

// Load returns nil if f is nil, which means no TLS settings. The client's certificate is read again at every handshake.
func (f *Files) Load() (*tls.Config, error) {
	if f == nil {
		return nil, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: f.ServerName}
	var rootsErr error
	if f.CAFile != "" {
		roots, err := os.ReadFile(f.CAFile)
		config.RootCAs = x509.NewCertPool()
		if err != nil || !config.RootCAs.AppendCertsFromPEM(roots) {
			rootsErr = &relay.ConfigError{
				Key:         "tls.ca_file",
				Problem:     "no certificate could be read; give the path of a readable PEM file",
				MissingFile: errors.Is(err, fs.ErrNotExist),
			}
		}
	}
	if f.CertFile == "" && f.KeyFile == "" {
		return config, rootsErr
	}
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		identity, err := tls.LoadX509KeyPair(f.CertFile, f.KeyFile)
		if err != nil {
			// The cause is left out: it would quote a key pasted in place of a path.
			return nil, &relay.ConfigError{
				Key: "tls.cert_file",
				Problem: "no identity could be read; " +
					"give cert_file and key_file as the paths of a readable PEM certificate and its unencrypted key",
				MissingFile: errors.Is(err, fs.ErrNotExist) && f.CertFile != "" && f.KeyFile != "",
			}
		}
		return &identity, nil
	}
	_, err := config.GetClientCertificate(nil)
	return config, errors.Join(rootsErr, err)
}

// Refused reports whether a connection failed over a certificate, ours or the server's, or because the server has no TLS.
func Refused(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, plain := errors.AsType[tls.RecordHeaderError](err)
	_, unreadable := errors.AsType[*relay.ConfigError](err)
	alert, fromPeer := errors.AsType[*net.OpError](err)
	// crypto/tls exports no type for an alert that the server sent.
	refusedByServer := fromPeer && alert.Op == "remote error" && strings.Contains(alert.Err.Error(), "certificate")
	return untrusted || plain || unreadable || refusedByServer
}

// DialFunc is the type of net.Dialer's DialContext.
type DialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// Dial returns a function that makes TLS connections, and calls load for each, so that it trusts the roots that are
// in the file just now. While load fails, as it does when a file is being replaced, the last good config stays.
func Dial(plain *net.Dialer, first *tls.Config, load func() (*tls.Config, error), protocols ...string) DialFunc {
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
