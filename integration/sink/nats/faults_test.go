package nats_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	natsserver "github.com/nats-io/nats-server/v2/server"
	client "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nkeys"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/natstest"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/nats"
)

func TestStreamsOwnLimits(t *testing.T) {
	server, stream, driver := connect(t, nats.Config{}, jetstream.StreamConfig{MaxMsgSize: 1000, MaxMsgs: 2, Discard: jetstream.DiscardNew})
	events := sinkdriver.Events("a", "b", "c", "d")
	events[1].Payload = make([]byte, 1000)
	driver.Expect("accepted rejected accepted", events[:3]...)
	driver.Expect("throttled", events[3])
	// The id of a refused message must not be remembered as a duplicate.
	testkit.Check(t, stream.Purge(t.Context()))
	driver.Expect("accepted", events[3])
	if got := sinkdriver.IDs(testkit.Must(server.Read())(t)); got != "e4" {
		t.Errorf("%q arrived", got)
	}

	sealed := stream.CachedInfo().Config
	sealed.Sealed = true
	testkit.Must(server.Client().UpdateStream(t.Context(), sealed))(t)
	driver.Expect("misconfigured", events[0])
}

func TestHugeHeadersAreTheEventsFault(t *testing.T) {
	_, _, driver := connect(t, nats.Config{}, jetstream.StreamConfig{})
	driver.Expect("rejected accepted", sinkdriver.Events(strings.Repeat("k", 70_000), "b")...)
}

func TestMissingStream(t *testing.T) {
	server, _, driver := connect(t, nats.Config{}, jetstream.StreamConfig{})
	testkit.Check(t, server.Client().DeleteStream(t.Context(), "events"))
	sinkdriver.ExpectError(t, driver.Call(sinkdriver.Events("a")...)[0].Err, relay.Misconfigured, "no stream listens")
	sinkdriver.ExpectNoConnection(t, newSink(t, server.URL, nats.Config{}), relay.Misconfigured, "no stream listens")

	plain := natstest.Start(t, func(options *natsserver.Options) { options.JetStream = false })
	for _, subject := range []string{"events.all", "events.{event_type}"} {
		sinkdriver.ExpectNoConnection(t, newSink(t, plain.URL, nats.Config{Subject: subject}), relay.Misconfigured, "JetStream")
	}
}

func TestRiskyStreams(t *testing.T) {
	for warning, settings := range map[string]jetstream.StreamConfig{
		"memory_stream": {Storage: jetstream.MemoryStorage}, "async_stream": {PersistMode: jetstream.AsyncPersistMode},
	} {
		if _, _, driver := connect(t, nats.Config{}, settings); !driver.Warned(warning) {
			t.Error("no warning", warning)
		}
		_, _, driver := connect(t, nats.Config{Subject: "events.{event_type}"}, settings)
		driver.Expect("accepted", sinkdriver.Events("a")...)
		testkit.Eventually(t, "a templated subject's stream gets the warning "+warning, func() bool { return driver.Warned(warning) })
	}
	if _, _, driver := connect(t, nats.Config{}, jetstream.StreamConfig{Retention: jetstream.InterestPolicy}); !driver.Warned("stream_without_consumers") {
		t.Error("no warning of a stream without consumers")
	}
	server := natstest.Start(t, nil)
	server.NewStream(jetstream.StreamConfig{NoAck: true})
	sinkdriver.ExpectNoConnection(t, newSink(t, server.URL, nats.Config{}), relay.Misconfigured, "no_ack")
}

func TestStreamThatLosesMessagesIsReported(t *testing.T) {
	for storage, loses := range map[jetstream.StorageType]bool{jetstream.MemoryStorage: true, jetstream.FileStorage: false} {
		server, events := natstest.Start(t, nil), sinkdriver.Events("a", "b", "c")
		sink := newSink(t, server.URL, nats.Config{})
		server.NewStream(jetstream.StreamConfig{Storage: storage})
		sinkdriver.Connect(t, sink).Expect("accepted", events[:2]...)
		server.Stop()
		server.Restart()
		server.NewStream(jetstream.StreamConfig{Storage: storage})
		driver := sinkdriver.Connect(t, sink)
		if driver.Expect("accepted", events[1:]...); driver.Warned("data_loss") != loses {
			t.Errorf("%s: warned of a loss: %v", storage, !loses)
		}
	}
}

// A responder stands in for a cluster's troubles, which one server cannot have.
func TestRepliesOfATroubledCluster(t *testing.T) {
	server, _, driver := connect(t, nats.Config{Subject: "troubled.{event_type}"}, jetstream.StreamConfig{})
	conn := server.Client().Conn()
	testkit.Must(conn.Subscribe("troubled.>", func(message *client.Msg) {
		reply := fmt.Sprintf(`{"error":{"code":503,"err_code":%s,"description":"trouble"}}`, message.Header.Get("aggregate_id"))
		_ = message.Respond([]byte(reply))
	}))(t)
	testkit.Check(t, conn.FlushTimeout(testkit.Patience))
	driver.Expect("retry retry throttled throttled misconfigured retry", sinkdriver.Events("10008", "10158", "10167", "10002", "10039", "no JSON")...)
}

func TestRestartBreaksTheWriterAndRepeatsNothing(t *testing.T) {
	server, _, driver := connect(t, nats.Config{}, jetstream.StreamConfig{})
	events, sink := sinkdriver.Events("a", "b"), newSink(t, server.URL, nats.Config{})
	driver.Expect("accepted", events[0])
	server.Stop()
	driver.Expect("broken", events[1])
	sinkdriver.ExpectNoConnection(t, sink, relay.Retry, testbed.Loopback(server.Port))
	server.Restart()
	sinkdriver.Connect(t, sink).Expect("accepted", events...)
	if got := sinkdriver.IDs(testkit.Must(server.Read())(t)); got != "e1 e2" {
		t.Errorf("%q arrived", got)
	}
}

// deaf greets a client as a server would, and then reads nothing more.
func deaf(t *testing.T, greeting string) string {
	listener := testkit.Must(net.Listen("tcp", testbed.Loopback(0)))(t)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		context.AfterFunc(t.Context(), func() { _ = conn.Close() })
		_, _ = conn.Write([]byte(greeting))
		for buffer := make([]byte, 4096); greeting != ""; {
			size, err := conn.Read(buffer)
			if text := string(buffer[:size]); strings.Contains(text, "PING") {
				_, _ = conn.Write([]byte("PONG\r\n"))
			} else if err != nil || strings.Contains(text, "$JS.API") {
				_, _ = conn.Write([]byte("-ERR 'Permissions Violation for Publish to \"$JS.API.STREAM.NAMES\"'\r\n"))
				return
			}
		}
	}()
	return "nats://" + listener.Addr().String()
}

func TestDeadlinesHoldWhenTheServerStopsReading(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := newSink(t, deaf(t, ""), nats.Config{}).Connect(ctx, relay.WriteOptions{Timeout: time.Hour})
	sinkdriver.ExpectError(t, err, relay.Retry, "NATS at")

	sink := newSink(t, deaf(t, "INFO {\"headers\":true,\"proto\":1,\"max_payload\":67108864}\r\n"), nats.Config{})
	writer := testkit.Must(sink.Connect(t.Context(), relay.WriteOptions{Timeout: time.Hour, Warn: func(string, string) {}}))(t)
	defer writer.Close()
	events := sinkdriver.Events("a", "b")
	events[0].Payload = make([]byte, 32<<20) // More than the sockets' buffers hold.
	for range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		for _, result := range writer.Publish(ctx, relay.Lane{Destination: "events.all"}, events) {
			sinkdriver.ExpectError(t, result.Err, relay.Retry, "deadline")
		}
		cancel()
	}
}

func TestLoginsAndPermissions(t *testing.T) {
	only := func(publish, subscribe string) *natsserver.Permissions {
		return &natsserver.Permissions{Publish: &natsserver.SubjectPermission{Allow: []string{publish}}, Subscribe: &natsserver.SubjectPermission{Allow: []string{subscribe}}}
	}
	server := natstest.Start(t, func(options *natsserver.Options) {
		options.Users = []*natsserver.User{
			{Username: "admin", Password: "p"},
			{Username: "narrow", Password: sinkdriver.Secret + "/", Permissions: only("events.Booked", "_INBOX.>")},
			{Username: "deaf", Password: sinkdriver.Secret + "/", Permissions: only(">", "nothing")},
		}
	})
	server.NewStream(jetstream.StreamConfig{}, client.UserInfo("admin", "p"))
	as := func(user, subject string) relay.Sink {
		return newSink(t, fmt.Sprintf("nats://%s:%s%%2F@%s", user, sinkdriver.Secret, testbed.Loopback(server.Port)), nats.Config{Subject: subject})
	}
	sinkdriver.ExpectNoConnection(t, as("admin", ""), relay.Misconfigured, "check the credentials")
	sinkdriver.ExpectNoConnection(t, as("deaf", ""), relay.Misconfigured, "may not subscribe")

	events := sinkdriver.Events("a", "b")
	events[1].Type = `Can"celled`
	sinkdriver.ExpectError(t, sinkdriver.Connect(t, as("narrow", "")).Call(events[0])[0].Err, relay.Misconfigured, "events.all: the user may not publish")
	driver := sinkdriver.Connect(t, as("narrow", "events.{event_type}"))
	sinkdriver.ExpectError(t, driver.Call(events[1])[0].Err, relay.Rejected, "may not publish")
	if driver.Expect("accepted", events[0]); !driver.Warned("unknown_stream_settings") {
		t.Error("no warning")
	}
	_, _, err := driver.Reread(events[0])
	sinkdriver.ExpectError(t, err, relay.Misconfigured, "API at $JS.API.STREAM.NAMES")
}

func TestPasswordWithAComma(t *testing.T) {
	server := natstest.Start(t, func(options *natsserver.Options) { options.Username, options.Password = "user", sinkdriver.Secret+",x" })
	server.NewStream(jetstream.StreamConfig{}, client.UserInfo("user", sinkdriver.Secret+",x"))
	sink := newSink(t, "nats://user:"+sinkdriver.Secret+"%2Cx@"+testbed.Loopback(server.Port), nats.Config{})
	sinkdriver.Connect(t, sink).Expect("accepted", sinkdriver.Events("a")...)
}

func TestMutualTLSAndToken(t *testing.T) {
	identity := testbed.NewCertificate(t)
	server := natstest.Start(t, func(options *natsserver.Options) {
		options.TLSConfig = &tls.Config{Certificates: []tls.Certificate{identity.Pair}, ClientCAs: identity.Roots, ClientAuth: tls.RequireAndVerifyClientCert}
		options.Authorization = sinkdriver.Secret
	})
	server.NewStream(jetstream.StreamConfig{}, client.Token(sinkdriver.Secret), client.RootCAs(identity.CertFile), client.ClientCert(identity.CertFile, identity.KeyFile))
	url, files := "tls://"+sinkdriver.Secret+"@"+testbed.Loopback(server.Port), &nats.TLS{CAFile: identity.CertFile, CertFile: identity.CertFile, KeyFile: identity.KeyFile}
	sinkdriver.Connect(t, newSink(t, url, nats.Config{TLS: files})).Expect("accepted", sinkdriver.Events("a")...)
	sinkdriver.ExpectNoConnection(t, newSink(t, url, nats.Config{}), relay.Misconfigured, "check url and tls")
	sinkdriver.ExpectNoConnection(t, newSink(t, natstest.Start(t, nil).URL, nats.Config{TLS: files}), relay.Misconfigured, "check url and tls")
}

func TestWebSocket(t *testing.T) {
	port := testbed.FreePort()
	server := natstest.Start(t, func(options *natsserver.Options) {
		options.Websocket = natsserver.WebsocketOpts{Host: "127.0.0.1", Port: port, NoTLS: true}
	})
	server.NewStream(jetstream.StreamConfig{})
	sinkdriver.Connect(t, newSink(t, "ws://"+testbed.Loopback(port), nats.Config{})).Expect("accepted", sinkdriver.Events("a")...)
}

func TestCredentialsFile(t *testing.T) {
	public := func(pair nkeys.KeyPair) string { return testkit.Must(pair.PublicKey())(t) }
	operator, user := testkit.Must(nkeys.CreateOperator())(t), testkit.Must(nkeys.CreateUser())(t)
	system, account := testkit.Must(nkeys.CreateAccount())(t), testkit.Must(nkeys.CreateAccount())(t)
	accounts, claims := &natsserver.MemAccResolver{}, jwt.NewAccountClaims(public(account))
	claims.Limits.JetStreamLimits = jwt.JetStreamLimits{DiskStorage: -1, Streams: -1}
	for _, each := range []*jwt.AccountClaims{claims, jwt.NewAccountClaims(public(system))} {
		testkit.Check(t, accounts.Store(each.Subject, testkit.Must(each.Encode(operator))(t)))
	}
	server := natstest.Start(t, func(options *natsserver.Options) {
		options.TrustedKeys, options.AccountResolver, options.SystemAccount = []string{public(operator)}, accounts, public(system)
	})
	file, token := filepath.Join(t.TempDir(), "relay.creds"), testkit.Must(jwt.NewUserClaims(public(user)).Encode(account))(t)
	testkit.Check(t, os.WriteFile(file, testkit.Must(jwt.FormatUserConfig(token, testkit.Must(user.Seed())(t)))(t), 0o600))
	server.NewStream(jetstream.StreamConfig{}, client.UserCredentials(file))
	sinkdriver.Connect(t, newSink(t, server.URL, nats.Config{CredentialsFile: file})).Expect("accepted", sinkdriver.Events("a")...)
	sinkdriver.ExpectNoConnection(t, newSink(t, server.URL, nats.Config{}), relay.Misconfigured, "credentials_file")
}
