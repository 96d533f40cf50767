package awsx_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
)

func TestUnansweredRenewalOfCredentialsIsGivenUp(t *testing.T) {
	var requests atomic.Int32
	tokens := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _ = r.ParseForm(); requests.Add(1) == 2 {
			<-r.Context().Done()
			return
		}
		fmt.Fprint(w, `<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>A</AccessKeyId><SecretAccessKey>s</SecretAccessKey>
			<SessionToken>t</SessionToken><Expiration>2020-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>`)
	}))
	defer tokens.Close()
	defer tokens.CloseClientConnections()
	testkit.IsolateAWS()
	t.Setenv("AWS_ENDPOINT_URL_STS", tokens.URL)
	loaded := testkit.Must(awsx.Load(t.Context(), awsx.Options{Region: "us-east-1", RoleARN: "arn:aws:iam::123456789012:role/relay"}))(t)
	if err := testkit.Until(func() error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := loaded.Credentials.Retrieve(ctx)
		return err
	}); err != nil || requests.Load() < 3 {
		t.Errorf("after %d requests: %v", requests.Load(), err)
	}
}
