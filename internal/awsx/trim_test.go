package awsx_test

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/sqs"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
)

func TestCallThatNothingAnsweredReportsNoReply(t *testing.T) {
	testkit.IsolateAWS()
	loaded := testkit.Must(awsx.Load(t.Context(), awsx.Options{Region: "eu-west-1"}))(t)
	loaded.BaseEndpoint = new("http://" + testbed.Loopback(testbed.FreePort()))
	_, err := sqs.NewFromConfig(loaded).ListQueues(t.Context(), nil)
	if !errors.Is(err, syscall.ECONNREFUSED) || !strings.Contains(err.Error(), "ListQueues, Post") {
		t.Error(err)
	}
}
