package dynamostreams_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/dynamostreams"
)

// withFeedReplies returns a Kinesis source whose table answers the two calls about its feed with these handlers.
func withFeedReplies(t *testing.T, describe, enable http.HandlerFunc) relay.Source {
	stream := testbed.Own(fakestreams.Start(fakestreams.Options{Shards: 1, Kinesis: true, Others: testbed.SharedMoto(t).Endpoint}))(t)
	others := httputil.NewSingleHostReverseProxy(testkit.Must(url.Parse(stream.Endpoint))(t))
	table := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch _, operation, _ := strings.Cut(r.Header.Get("X-Amz-Target"), "."); operation {
		case "DescribeKinesisStreamingDestination":
			describe(w, r)
		case "EnableKinesisStreamingDestination":
			enable(w, r)
		default:
			others.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(table.Close)
	return testkit.Must(dynamostreams.NewKinesis(dynamostreams.KinesisConfig{TableConfig: quick(fakestreams.Table, table.URL), Stream: fakestreams.Table}))(t)
}

func reply(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = fmt.Fprint(w, body)
	}
}

func feedIs(status, description string) http.HandlerFunc {
	return reply(http.StatusOK, fmt.Sprintf(`{"KinesisDataStreamDestinations":[{"StreamArn":"stream/%s","DestinationStatus":%q,"DestinationStatusDescription":%q}]}`,
		fakestreams.Table, status, description))
}

func TestStreamThatTheTableDoesNotFeedIsRefused(t *testing.T) {
	t.Parallel()
	noFeed, crash := reply(http.StatusOK, `{"KinesisDataStreamDestinations":[]}`), reply(http.StatusInternalServerError, "<html>")
	hangUp := func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }
	for name, c := range map[string]struct {
		describe, enable http.HandlerFunc
		reason           string
	}{
		"enabling is cut off":        {noFeed, hangUp, "does not feed"},
		"enabling gets a bare 500":   {noFeed, crash, "does not feed"},
		"DynamoDB cannot be reached": {hangUp, hangUp, "DescribeKinesisStreamingDestination"},
		"enabling has failed":        {feedIs("ENABLE_FAILED", "no such role"), reply(http.StatusOK, "{}"), "no such role"},
		"an emulator has neither":    {crash, crash, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source := withFeedReplies(t, c.describe, c.enable)
			if _, err := setUp(t.Context(), source); (err == nil) != (c.reason == "") {
				t.Errorf("setting up gave %v", err)
			}
			if _, err := source.Start(t.Context(), "", relay.Earliest); (err == nil) != (c.reason == "") || err != nil && !strings.Contains(err.Error(), c.reason) {
				t.Errorf("a new route got %v, want %q", err, c.reason)
			}
		})
	}
}

// A first scan that began now would miss the changes that are made before the feed starts.
func TestRouteDoesNotBeginWhileTheFeedIsBeingEnabled(t *testing.T) {
	t.Parallel()
	if _, err := withFeedReplies(t, feedIs("ENABLING", ""), nil).Start(t.Context(), "", relay.Earliest); err == nil || !strings.Contains(err.Error(), "ENABLING") {
		t.Errorf("got %v", err)
	}
}

func TestFailedFeedGivesItsReasonThoughNoStreamIsNamed(t *testing.T) {
	t.Parallel()
	table := httptest.NewServer(feedIs("ENABLE_FAILED", "no such role"))
	defer table.Close()
	source := testkit.Must(dynamostreams.NewKinesis(dynamostreams.KinesisConfig{TableConfig: quick(fakestreams.Table, table.URL)}))(t)
	if _, err := source.Start(t.Context(), "", relay.Earliest); err == nil || !strings.Contains(err.Error(), "no such role") {
		t.Errorf("got %v", err)
	}
}

func TestKMSErrorOfAStreamNamesTheKey(t *testing.T) {
	c := onFake(t, fakestreams.Options{Shards: 1, Kinesis: true})
	c.Intercept(func(operation, _ string) string {
		return map[string]string{"GetRecords": "KMSAccessDeniedException"}[operation]
	})
	if err := c.read(func(relay.Batch) bool { return false }); !strings.Contains(err.Error(), "kms:Decrypt") {
		t.Error(err)
	}
}
