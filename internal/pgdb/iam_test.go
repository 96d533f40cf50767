package pgdb

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// isolateAWS leaves the SDK nothing to find but the credentials file, whose path it returns.
func isolateAWS(t *testing.T) string {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	path := filepath.Join(t.TempDir(), "credentials")
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", path)
	t.Setenv("AWS_CONFIG_FILE", os.DevNull)
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
	writeKey(t, path, "first")
	return path
}

func writeKey(t *testing.T, path, id string) {
	if err := os.WriteFile(path, []byte("[default]\naws_access_key_id = "+id+"\naws_secret_access_key = dummy\n"), 0o600); err != nil {
		t.Fatal(err)
	}
}

// signer returns the key and the region of a new token. It does not connect.
func signer(t *testing.T, config *Config) string {
	t.Helper()
	attempt, err := config.attempt()
	if err == nil {
		err = config.logIn(t.Context(), attempt)
	}
	if err != nil {
		return err.Error()
	}
	if attempt.Host != "localhost" && (attempt.TLSConfig == nil || len(attempt.Fallbacks) > 0) {
		t.Errorf("the token for %s may be sent without TLS", attempt.Host)
	}
	_, query, _ := strings.Cut(attempt.Password, "?")
	values, _ := url.ParseQuery(query)
	scope := strings.Split(values.Get("X-Amz-Credential"), "/")
	return scope[0] + " " + scope[2]
}

func mustParseLogin(t *testing.T, url string, login Login) *Config {
	t.Helper()
	config, err := ParseLogin(url, login)
	if err != nil {
		t.Fatal(err)
	}
	return config
}

func TestIAMFindsTheRegionAndKeepsToTLS(t *testing.T) {
	isolateAWS(t)
	for _, c := range []struct{ address, key, environment, want string }{
		{"a.b.eu-west-1.rds.amazonaws.com", "", "us-east-2", "first eu-west-1"},
		{"a.proxy-b.us-gov-west-1.rds.amazonaws.com?sslmode=allow", "", "", "first us-gov-west-1"},
		{"a.b.rds.cn-north-1.amazonaws.com.cn", "", "", "first cn-north-1"},
		{"a.b.eu-west-1.rds.amazonaws.com", "eu-west-3", "", "first eu-west-3"},
		{"localhost?sslmode=disable", "", "us-east-2", "first us-east-2"},
		{"localhost", "", "", "set the source's region"},
	} {
		t.Setenv("AWS_REGION", c.environment)
		if got := signer(t, mustParseLogin(t, "postgres://relay@"+c.address, Login{Auth: authIAM, Region: c.key})); !strings.Contains(got, c.want) {
			t.Errorf("%+v: %s", c, got)
		}
	}
}

func TestIAMRefusesWhatCannotWork(t *testing.T) {
	for _, c := range []struct {
		url, want string
		login     Login
	}{
		{"postgres://db/app?sslmode=disable", "needs TLS", Login{Auth: authIAM}},
		{"postgres://a,b/app", "one host and port", Login{Auth: authIAM}},
		{"host=/run/postgresql", "one host and port", Login{Auth: authIAM}},
		{"postgres://db/app", "use password or aws-iam", Login{Auth: "iam"}},
		{"postgres://db/app", "region: has no effect", Login{Region: "eu-west-1"}},
		{"postgres://db/app", "not a region", Login{Auth: authIAM, Region: "Ireland"}},
	} {
		if _, err := ParseLogin(c.url, c.login); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestIAMFollowsACredentialsFileAndAssumesARoleOnce(t *testing.T) {
	path := isolateAWS(t)
	login := Login{Auth: authIAM, Region: "eu-west-1"}
	config := mustParseLogin(t, "postgres://relay@localhost/app", login)
	for _, id := range []string{"first", "second"} {
		if writeKey(t, path, id); signer(t, config) != id+" eu-west-1" {
			t.Errorf("want %s, got %s", id, signer(t, config))
		}
	}

	var calls atomic.Int64
	sts := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>role%d</AccessKeyId><SecretAccessKey>dummy</SecretAccessKey>`+
			`<SessionToken>dummy</SessionToken><Expiration>%s</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>`,
			calls.Add(1), time.Now().Add(time.Hour).UTC().Format(time.RFC3339))
	}))
	defer sts.Close()
	t.Setenv("AWS_ENDPOINT_URL", sts.URL)
	login.RoleARN = "arn:aws:iam::123456789012:role/relay"
	config = mustParseLogin(t, "postgres://relay@localhost/app", login)
	if first, second := signer(t, config), signer(t, config.Copy()); first != "role1 eu-west-1" || second != first {
		t.Errorf("signed by %s and %s", first, second)
	}
}
