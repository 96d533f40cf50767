package awsx_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
)

const role = "arn:aws:iam::123456789012:role/relay"

// issuer is STS and a container's credentials endpoint. The access key of its credentials is the request's number.
type issuer struct {
	requests atomic.Int32
	expires  atomic.Pointer[time.Time]
	// faults has the status and the code of the next replies.
	faults chan [2]string
}

// startIssuer points the default chain at a new issuer, in one of three ways.
func startIssuer(t *testing.T, way string) (*issuer, awsx.Options) {
	i := &issuer{faults: make(chan [2]string, 2)}
	i.expires.Store(new(time.Now().Add(time.Hour)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		number, action, expires := i.requests.Add(1), r.FormValue("Action"), i.expires.Load().UTC().Format(time.RFC3339)
		w.Header().Set("Connection", "close")
		switch {
		case len(i.faults) > 0:
			fault := <-i.faults
			w.WriteHeader(map[string]int{"client": http.StatusBadRequest, "server": http.StatusServiceUnavailable}[fault[0]])
			fmt.Fprintf(w, `<ErrorResponse><Error><Code>%s</Code></Error></ErrorResponse>`, fault[1])
		case action == "":
			fmt.Fprintf(w, `{"AccessKeyId":"%d","SecretAccessKey":"s","Token":"t","Expiration":%q}`, number, expires)
		default:
			fmt.Fprintf(w, `<%[1]sResponse><%[1]sResult><Credentials><AccessKeyId>%d</AccessKeyId><SecretAccessKey>s</SecretAccessKey>
				<SessionToken>t</SessionToken><Expiration>%s</Expiration></Credentials></%[1]sResult></%[1]sResponse>`, action, number, expires)
		}
	}))
	t.Cleanup(server.Close)
	testkit.IsolateAWS()
	t.Setenv("AWS_ENDPOINT_URL_STS", server.URL)
	options := awsx.Options{Region: "us-east-1"}
	switch way {
	case "role_arn":
		options.RoleARN = role
		return i, options
	case "web identity":
		file := filepath.Join(t.TempDir(), "token")
		testkit.Check(t, os.WriteFile(file, []byte("dummy"), 0o600))
		t.Setenv("AWS_WEB_IDENTITY_TOKEN_FILE", file)
		t.Setenv("AWS_ROLE_ARN", role)
	case "container":
		t.Setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", server.URL)
	}
	t.Setenv("AWS_ACCESS_KEY_ID", "")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "")
	return i, options
}

// The client's clock is simulated, and stands still while a request is open.
func TestCredentialsAreRenewedEarlyButNotForEachRequest(t *testing.T) {
	for _, way := range []string{"role_arn", "web identity", "container"} {
		for life, renewal := range map[time.Duration]time.Duration{15 * time.Minute: 10 * time.Minute, 4 * time.Minute: 2 * time.Minute} {
			t.Run(fmt.Sprint(way, " ", life), func(t *testing.T) {
				server, options := startIssuer(t, way)
				synctest.Test(t, func(t *testing.T) {
					server.expires.Store(new(time.Now().Add(life)))
					credentials := testkit.Must(awsx.Load(t.Context(), options))(t).Credentials
					server.expires.Store(new(time.Now().Add(renewal + life)))
					for i, wait := range []time.Duration{0, renewal - time.Second, time.Second, 0} {
						time.Sleep(wait)
						if got, want := testkit.Must(credentials.Retrieve(t.Context()))(t).AccessKeyID, fmt.Sprint(1+i/2); got != want {
							t.Fatalf("step %d has the credentials of request %s, want %s", i, got, want)
						}
					}
				})
			})
		}
	}
}

func TestTemporaryErrorsOfSTSAreRetried(t *testing.T) {
	for way, faults := range map[string][][2]string{
		"role_arn":     {{"server", "ServiceUnavailable"}, {"client", "Throttling"}},
		"web identity": {{"client", "InvalidIdentityToken"}, {"client", "IDPCommunicationError"}},
	} {
		t.Run(way, func(t *testing.T) {
			server, options := startIssuer(t, way)
			for _, fault := range faults {
				server.faults <- fault
			}
			if attempts := testkit.Must(awsx.Load(t.Context(), options))(t).Retryer().MaxAttempts(); attempts != 1 {
				t.Errorf("other calls make %d attempts", attempts)
			}
		})
	}
}
