package sqs_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
)

func expectNoSecret(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), sinkdriver.Secret) {
		t.Errorf("got %q, want %q and no secret", err, text)
	}
}

func TestRefusedSignatureShowsNoSessionToken(t *testing.T) {
	t.Setenv("AWS_SESSION_TOKEN", sinkdriver.Secret)
	_, sink := fake(t, fakesqs.Behaviour{OnRequest: func(r *http.Request, _ []fakesqs.Entry) fakesqs.Fault {
		return fakesqs.Fault{Code: "SignatureDoesNotMatch", Status: 403, Message: "The signature does not match.\n\n" +
			"The Canonical String for this request should have been\n'POST\n/\n\nx-amz-security-token:" + r.Header.Get("X-Amz-Security-Token")}
	}})
	results := sinkdriver.Connect(t, sink).Expect(relay.Misconfigured.String(), sinkdriver.Events("a")...)
	expectNoSecret(t, results[0].Err, "The signature does not match")
}

func TestCredentialProcessIsNotQuoted(t *testing.T) {
	file := filepath.Join(t.TempDir(), "config")
	testkit.Check(t, os.WriteFile(file, []byte("[default]\ncredential_process = echo Welcome SecretAccessKey "+sinkdriver.Secret+"\n"), 0o600))
	t.Setenv("AWS_CONFIG_FILE", file)
	t.Setenv("AWS_ACCESS_KEY_ID", "")
	_, sink := fake(t, fakesqs.Behaviour{})
	_, err := sinkdriver.TryConnect(t, sink, "")
	expectNoSecret(t, err, "parse failed of process output")
}
