package awsx_test

import (
	"errors"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/sqs"

	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
)

func TestCallThatNothingAnsweredReportsNoReply(t *testing.T) {
	testkit.IsolateAWS()
	loaded := testkit.Must(awsx.Load(t.Context(), awsx.Options{Region: "eu-west-1"}))(t)
	closed := httptest.NewServer(nil)
	closed.Close()
	loaded.BaseEndpoint = &closed.URL
	_, err := sqs.NewFromConfig(loaded).ListQueues(t.Context(), nil)
	if !errors.Is(err, syscall.ECONNREFUSED) || !strings.Contains(err.Error(), "ListQueues, Post") {
		t.Error(err)
	}
}
