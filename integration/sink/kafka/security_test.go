package kafka_test

import (
	"crypto/tls"
	"encoding/json"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/sink/kafka"
)

func securedTopic(t *testing.T, options ...kfake.Opt) *topic {
	broker := fakeBroker(t, append(options, kfake.SeedTopics(1, "events"))...)
	return &topic{t, broker, kafka.Config{Brokers: []string{broker.Address}, Topic: "events"}}
}

func (p *topic) expectRefusal(fix string) error {
	p.t.Helper()
	_, err := sinkdriver.TryConnect(p.t, p.sink(), "")
	if err == nil || !strings.Contains(err.Error(), fix) {
		p.t.Fatalf("got %v, want an error that mentions %q", err, fix)
	}
	return err
}

func TestMutualTLS(t *testing.T) {
	server, client := testbed.NewCertificate(t), testbed.NewCertificate(t)
	p := securedTopic(t, kfake.TLS(&tls.Config{
		Certificates: []tls.Certificate{server.Pair}, ClientCAs: client.Roots, ClientAuth: tls.RequireAndVerifyClientCert,
		// In 1.3 the refusal of a client comes after the handshake, where it races with the first request.
		MinVersion: tls.VersionTLS12, MaxVersion: tls.VersionTLS12,
	}))
	for _, wrong := range []*kafka.TLS{
		{CertFile: client.CertFile, KeyFile: client.KeyFile},
		{CAFile: server.CertFile},
		{CAFile: server.CertFile, CertFile: client.CertFile, KeyFile: client.KeyFile, ServerName: "another"},
	} {
		p.config.TLS = wrong
		if err := p.expectRefusal("tls settings"); relay.ResultOf(err).Outcome != relay.Misconfigured {
			t.Errorf("%+v: %v is taken for an outage", wrong, err)
		}
	}
	p.config.TLS = &kafka.TLS{CAFile: server.CertFile, CertFile: client.CertFile, KeyFile: client.KeyFile}
	p.connect().Expect("accepted", sinkdriver.Events("a")...)
}

func TestSASL(t *testing.T) {
	for _, mechanism := range []string{"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"} {
		t.Run(mechanism, func(t *testing.T) {
			p := securedTopic(t, kfake.EnableSASL(), kfake.Superuser(mechanism, "relay", "right"))
			p.config.SASL = &kafka.SASL{Mechanism: mechanism, Username: "relay", Password: "hunter2"}
			if err := p.expectRefusal("sasl settings"); strings.Contains(err.Error(), "hunter2") {
				t.Error(err)
			}
			p.config.SASL.Password = "right"
			p.connect().Expect("accepted", sinkdriver.Events("a")...)
		})
	}
}

// No emulator has MSK's side of this, so the test reads the signed request instead.
func TestMSKIAMSignsWithTheDefaultChain(t *testing.T) {
	t.Setenv("AWS_REGION", "eu-west-1")
	t.Setenv("AWS_SESSION_TOKEN", "token")
	server := testbed.NewCertificate(t)
	p := securedTopic(t, kfake.TLS(&tls.Config{Certificates: []tls.Certificate{server.Pair}, MinVersion: tls.VersionTLS12}))
	logins := make(chan []byte, 100)
	p.broker.Fake.Control(func(request kmsg.Request) (kmsg.Response, error, bool) {
		p.broker.Fake.KeepControl()
		switch reply := request.ResponseKind().(type) {
		case *kmsg.SASLHandshakeResponse:
			return reply, nil, true
		case *kmsg.SASLAuthenticateResponse:
			login, _ := request.(*kmsg.SASLAuthenticateRequest)
			logins <- login.SASLAuthBytes
			reply.SASLAuthBytes = []byte(`{"version":"2020_10_22"}`)
			return reply, nil, true
		}
		return nil, nil, false
	})
	p.config.TLS, p.config.SASL = &kafka.TLS{CAFile: server.CertFile}, &kafka.SASL{Mechanism: "AWS_MSK_IAM"}
	p.connect().Expect("accepted", sinkdriver.Events("a")...)

	var login map[string]string
	if len(logins) == 0 || json.Unmarshal(<-logins, &login) != nil {
		t.Fatal("no login")
	}
	credential := login["x-amz-credential"]
	if !strings.HasPrefix(credential, "dummy/") || !strings.Contains(credential, "/eu-west-1/kafka-cluster/") ||
		login["x-amz-security-token"] != "token" || len(login["x-amz-signature"]) != 64 {
		t.Errorf("%v", login)
	}
}
