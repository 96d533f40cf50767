// Package publisher implements the NATS sink.
package publisher

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nkeys"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/internal/tlsx"
)

// Sink implements relay.Sink.
type Sink struct {
	// Servers may hold credentials.
	Servers         []*url.URL
	Subject         format.Template
	Domain          string
	Format          format.Format
	CredentialsFile string
	TLS             *tlsx.Files

	// acknowledged is not in the writer, since a server that restarts and loses messages also ends the writer.
	acknowledged sequences
}

// Features implements relay.Sink.
func (s *Sink) Features() relay.SinkFeatures {
	return relay.SinkFeatures{TypedChanges: s.Format.NeedsTypedChanges()}
}

// Security reads the TLS and credentials files.
func (s *Sink) Security() (options []nats.Option, _ error) {
	security, err := s.TLS.Load()
	if err != nil {
		return nil, err
	}
	if security != nil {
		options = append(options, nats.Secure(security))
	}
	if s.CredentialsFile == "" {
		return options, nil
	}
	credentials, err := os.ReadFile(s.CredentialsFile)
	if err == nil {
		_, err = nkeys.ParseDecoratedUserNKey(credentials)
	}
	if err != nil {
		// The cause is left out: it would quote credentials pasted in place of a path.
		return nil, &relay.ConfigError{
			Key:         "credentials_file",
			Problem:     "no user's seed could be read; give the path of a readable .creds file",
			MissingFile: errors.Is(err, fs.ErrNotExist),
		}
	}
	return append(options, nats.UserCredentialBytes(credentials)), nil
}

// Connect makes one connection, which the client may not replace: it would resend what it had
// buffered, and hide a refused login. The route connects again instead.
func (s *Sink) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	settings, err := s.Security()
	if err != nil {
		return nil, relay.Misconfigured.Wrap(err)
	}
	encoder, err := s.Format.NewEncoder(ctx, options)
	if err != nil {
		return nil, err
	}
	w := &writer{
		sink: s, encoder: encoder, options: options, dialer: &dialer{ctx: ctx}, subjects: map[string]string{},
		interest: interest{streams: map[string]knownStream{}, consumers: map[string]string{}},
		acks:     s.acknowledged.newWatch(),
	}
	_, w.fixed = s.Subject.Literal()
	var addresses []string
	for _, server := range s.Servers {
		// net/url leaves a password's comma bare, and the client would split the list there and quote the pieces.
		addresses = append(addresses, strings.ReplaceAll(server.String(), ",", "%2C"))
	}
	// A server that is silent leaves the others their share of the time.
	w.dialer.Timeout = options.Timeout / time.Duration(len(addresses))
	defer context.AfterFunc(ctx, w.dialer.closeSocket)()
	w.conn, err = nats.Connect(strings.Join(addresses, ","), append(settings,
		nats.Name("relay "+options.Route), nats.NoReconnect(), nats.SetCustomDialer(w.dialer), nats.SkipHostLookup(),
		nats.Timeout(w.dialer.Timeout), nats.FlusherTimeout(options.Timeout), nats.PingInterval(options.Timeout), nats.MaxPingsOutstanding(2),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { w.denials.onError(err) }))...)
	if err != nil {
		return nil, s.explainLogin(err)
	}
	w.streams, err = s.jetStream(w.conn)
	if err == nil {
		err = w.inspect(ctx)
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (s *Sink) jetStream(conn *nats.Conn) (jetstream.JetStream, error) {
	if s.Domain != "" {
		return jetstream.NewWithDomain(conn, s.Domain)
	}
	return jetstream.New(conn)
}

// refusedLogin matches the server's words, which the client passes on as text.
var refusedLogin = regexp.MustCompile(`(?i)authorization violation|authentication (expired|revoked)`)

func (s *Sink) explainLogin(err error) error {
	var hosts []string
	for _, server := range s.Servers {
		hosts = append(hosts, server.Host)
	}
	err = fmt.Errorf("NATS at %s: %w", strings.Join(hosts, ", "), err)
	switch {
	case refusedLogin.MatchString(err.Error()):
		return relay.Misconfigured.Wrap(fmt.Errorf("%w; check the credentials in url or credentials_file", err))
	case tlsx.Refused(err), errors.Is(err, nats.ErrSecureConnWanted), errors.Is(err, nats.ErrSecureConnRequired):
		return relay.Misconfigured.Wrap(fmt.Errorf("%w; check url and tls", err))
	}
	return err
}

// inspect proves that JetStream is on, and that a fixed subject has a stream that acknowledges messages.
func (w *writer) inspect(ctx context.Context) error {
	var stream jetstream.Stream
	var err error
	subject := w.sink.Subject.Sample("*")
	if w.fixed {
		stream, err = w.streamOf(ctx, subject)
	} else {
		_, err = callAPI(ctx, w, "INFO", w.streams.AccountInfo)
	}
	if errors.Is(err, errMayNotUseAPI) {
		w.interest.mayNotReadStreams.Store(w.fixed)
		w.warnOfUnknownStreams()
	} else if err != nil {
		return w.explain(subject, err)
	}
	if stream == nil {
		return nil
	}
	info := stream.CachedInfo()
	if info.Config.NoAck {
		return relay.Misconfigured.Wrap(fmt.Errorf("stream %s has no_ack set, so relay cannot know what it has stored; "+
			"turn that off", info.Config.Name))
	}
	w.warnOfSettings(info)
	w.interest.remember(stream)
	return nil
}

func (w *writer) warnOfUnknownStreams() {
	w.options.Warn("unknown_stream_settings", "may not ask JetStream about streams, so a missing one will look like an outage, "+
		"and one with interest retention "+
		"may drop events unnoticed; allow publishing to $JS.API.INFO, $JS.API.STREAM.NAMES and $JS.API.STREAM.INFO.*")
}
