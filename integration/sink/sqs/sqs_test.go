package sqs_test

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/sinktest"
	"github.com/relay/relay/sink/sqs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func emulated(t *testing.T, suffix string) sinktest.Subject {
	emulator := testbed.SharedSQS(t)
	url := testkit.Must(emulator.CreateQueue(testbed.Name(t) + suffix))(t)
	proxy := testbed.Own(testbed.StartProxy(emulator.Port))(t)
	return sinktest.Subject{
		Sink: testkit.Must(sqs.New(sqs.Config{QueueURL: url, Endpoint: "http://" + testbed.Loopback(proxy.Port)}))(t),
		Read: sinkdriver.Reader(func() ([]testbed.Message, error) { return emulator.Consume(url) }),
		Hang: proxy.Hang, TooLarge: 1 << 20, Avoid: []string{"😀"}, Deduplicates: suffix != "",
	}
}

func TestConformanceOnTheEmulator(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject { return emulated(t, ".fifo") })
}

func fake(t *testing.T, behaviour fakesqs.Behaviour) (*fakesqs.Queue, relay.Sink) {
	queue := testbed.Own(fakesqs.Start("events.fifo", behaviour))(t)
	return queue, testkit.Must(sqs.New(sqs.Config{QueueURL: queue.URL, Endpoint: queue.Endpoint}))(t)
}

func TestConformanceUnderAWSRules(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject {
		queue, sink := fake(t, fakesqs.Behaviour{})
		return sinktest.Subject{Sink: sink, Read: sinkdriver.Reader(queue.Read), TooLarge: 1 << 20, RetriesStoredOnce: true, Hang: func() func() {
			queue.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Hang})
			return func() { queue.Behave(fakesqs.Behaviour{}) }
		}}
	})
}

func TestStandardQueue(t *testing.T) {
	subject := emulated(t, "")
	driver := sinkdriver.Connect(t, subject.Sink)
	driver.Expect("accepted", sinkdriver.Events("a")...)
	if got := sinkdriver.IDs(testkit.Must(subject.Read())(t)); got != "e1" || !driver.Warned("unordered_queue") {
		t.Errorf("%q arrived; warned: %v", got, driver.Warned("unordered_queue"))
	}
}

func TestStandardQueueGetsNoDeduplicationID(t *testing.T) {
	queue := testbed.Own(fakesqs.Start("events", fakesqs.Behaviour{}))(t)
	sink := testkit.Must(sqs.New(sqs.Config{QueueURL: queue.URL, Endpoint: queue.Endpoint}))(t)
	sinkdriver.Connect(t, sink).Expect("accepted", sinkdriver.Events("a")...)
}

func TestEveryEntryOfAReplyIsRead(t *testing.T) {
	firstTry := map[string]string{}
	queue, sink := fake(t, fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		firstTry[entry.Group] = entry.Dedupe
		return map[string]fakesqs.Fault{
			"b": {Code: "InternalError", Status: 500},
			"c": {Unmentioned: true},
			"d": {Code: "KMS.ThrottlingException", Status: 400},
			"e": {Code: "InvalidMessageContents", Status: 400},
			"f": {Code: "KMS.AccessDeniedException", Status: 400},
		}[entry.Group]
	}})
	driver, events := sinkdriver.Connect(t, sink), sinkdriver.Events("a", "b", "c", "d", "e", "f", "g")
	driver.Expect("accepted retry retry throttled rejected misconfigured accepted", events...)

	queue.Behave(fakesqs.Behaviour{})
	driver.Expect("accepted", events[1:6]...)
	for _, entry := range queue.Stored() {
		if entry.Dedupe != firstTry[entry.Group] {
			t.Errorf("group %s was retried under another deduplication id", entry.Group)
		}
	}
}

func TestFailedCallIsClassifiedAndNotRepeated(t *testing.T) {
	t.Setenv("AWS_MAX_ATTEMPTS", "5")
	for fault, outcome := range map[fakesqs.Fault]string{
		{Code: "ServiceUnavailable", Status: 503}:                      "retry",
		{Code: "Unheard", Status: 502}:                                 "retry",
		{Code: "ExpiredTokenException", Status: 400}:                   "broken",
		{Code: "RequestThrottled", Status: 400}:                        "throttled",
		{Code: "KmsThrottled", Status: 400}:                            "throttled",
		{Code: "Unheard", Status: 429}:                                 "throttled",
		{Code: "AccessDenied", Status: 403}:                            "misconfigured",
		{Code: "KmsDisabled", Status: 400}:                             "misconfigured",
		{Code: "QueueDoesNotExist", Status: 400}:                       "misconfigured",
		{Code: "AWS.SimpleQueueService.NonExistentQueue", Status: 400}: "misconfigured",
		{Code: "BatchEntryIdsNotDistinct", Status: 400}:                "misconfigured",
	} {
		t.Run(fault.Code, func(t *testing.T) {
			queue, sink := fake(t, fakesqs.Behaviour{OnRequest: func(*http.Request, []fakesqs.Entry) fakesqs.Fault { return fault }})
			if sinkdriver.Connect(t, sink).Expect(outcome, sinkdriver.Events("a", "b")...); queue.Requests() != 1 {
				t.Errorf("%d requests for one call", queue.Requests())
			}
		})
	}
}

func TestCallIsSplitAfterEncoding(t *testing.T) {
	queue, sink := fake(t, fakesqs.Behaviour{})
	events := sinkdriver.Events(strings.Fields("a b c d e f g h i j")...)
	for _, event := range events {
		event.Payload = make([]byte, 100_000) // A third more in base64.
	}
	if sinkdriver.Connect(t, sink).Expect("accepted", events...); queue.Requests() != 2 {
		t.Errorf("%d requests, want 2", queue.Requests())
	}
}

func TestAttributesCountTowardsTheQueuesLimit(t *testing.T) {
	queue, sink := fake(t, fakesqs.Behaviour{MaxMessageSize: 1024})
	driver := sinkdriver.Connect(t, sink)
	const attributesSize = 6*len("String") + len("id"+"e1"+"aggregate_type"+"flight"+"aggregate_id"+"a"+"event_type"+"Booked"+"time"+"2026-03-01T10:34:56.78Z"+"sequence"+"000001")
	events := sinkdriver.Events("a", "b")
	events[0].Payload, events[1].Payload = bytes.Repeat([]byte("x"), 1024-attributesSize), bytes.Repeat([]byte("x"), 1025-attributesSize)
	driver.Expect("accepted", events[0])
	if driver.Expect("rejected", events[1]); queue.Requests() != 1 {
		t.Error("a message over the limit was sent")
	}
}

func TestQueuesLimitMayRise(t *testing.T) {
	testbed.Set(t, &awsx.RecheckEvery, 0)
	server, sink := fake(t, fakesqs.Behaviour{MaxMessageSize: 1024})
	driver, events := sinkdriver.Connect(t, sink), sinkdriver.Events("a")
	events[0].Payload = bytes.Repeat([]byte("x"), 2000)
	driver.Expect("rejected", events...)
	server.Behave(fakesqs.Behaviour{})
	driver.Expect("accepted", events...)
}

func TestRefusedBatchIsSplitToFindTheOffender(t *testing.T) {
	_, sink := fake(t, fakesqs.Behaviour{HideAttributes: true, OnRequest: func(_ *http.Request, entries []fakesqs.Entry) fakesqs.Fault {
		for _, entry := range entries {
			if entry.Group == "b" {
				return fakesqs.Fault{Code: "InvalidParameterValue", Status: 400}
			}
		}
		return fakesqs.Fault{}
	}})
	driver := sinkdriver.Connect(t, sink)
	if driver.Expect("accepted rejected accepted", sinkdriver.Events("a", "b", "c")...); !driver.Warned("unknown_size_limit") {
		t.Error("no warning that the limit is unknown")
	}
}

func TestDeduplicationDropsRetriesButNotReplays(t *testing.T) {
	subject := emulated(t, ".fifo")
	events := sinkdriver.Events("a", "a")
	events[1].ID = events[0].ID // Another row, whose writer reused an id.
	for _, scope := range []string{"first", "first", "after a reset"} {
		driver := testkit.Must(sinkdriver.TryConnect(t, subject.Sink, scope))(t)
		driver.Expect("accepted", events[0])
		driver.Expect("accepted", events[1])
	}
	if got := sinkdriver.IDs(testkit.Must(subject.Read())(t)); got != "e1 e1 e1 e1" {
		t.Errorf("%q arrived, want both events once for each scope", got)
	}
}

func TestUnfitGroupsAreHashedNotCut(t *testing.T) {
	queue, sink := fake(t, fakesqs.Behaviour{})
	long := strings.Repeat("k", 128)
	sinkdriver.Connect(t, sink).Expect("accepted", sinkdriver.Events(long, long+"a", long+"b", "a b")...)
	stored := queue.Stored()
	const sha256OfAB = "c8687a08aa5d6ed2044328fa6a697ab8e96dc34291e8c2034ae8c38e6fcc6d65"
	if stored[0].Group != long || stored[1].Group == stored[2].Group || stored[3].Group != sha256OfAB {
		t.Errorf("groups: %s, %s, %s, %s", stored[0].Group, stored[1].Group, stored[2].Group, stored[3].Group)
	}
}

func TestConnectFailures(t *testing.T) {
	queue, _ := fake(t, fakesqs.Behaviour{})
	expect := func(config sqs.Config, outcome relay.Outcome, text string) {
		t.Helper()
		_, err := sinkdriver.TryConnect(t, testkit.Must(sqs.New(config))(t), "")
		if relay.ResultOf(err).Outcome != outcome || !strings.Contains(err.Error(), text) {
			t.Errorf("got %s (%v), want %s with %q", relay.ResultOf(err).Outcome, err, outcome, text)
		}
	}
	expect(sqs.Config{QueueURL: queue.URL + "-missing", Endpoint: queue.Endpoint}, relay.Misconfigured, "queue exists")
	expect(sqs.Config{QueueURL: queue.URL, Endpoint: "http://" + testbed.Loopback(testbed.FreePort())}, relay.Retry, "refused")
	t.Setenv("AWS_ACCESS_KEY_ID", "")
	expect(sqs.Config{QueueURL: queue.URL, Endpoint: queue.Endpoint}, relay.Misconfigured, "no AWS credentials")
}

func TestAssumedRoleSignsForTheQueuesRegion(t *testing.T) {
	const role = "arn:aws:iam::123456789012:role/relay"
	tokens := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("Action") != "AssumeRole" || r.FormValue("RoleArn") != role {
			w.WriteHeader(http.StatusForbidden)
		}
		_, _ = fmt.Fprint(w, `<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ASSUMED</AccessKeyId><SecretAccessKey>s</SecretAccessKey>
			<SessionToken>t</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>`)
	}))
	defer tokens.Close()
	t.Setenv("AWS_ENDPOINT_URL_STS", tokens.URL)
	t.Setenv("AWS_REGION", "us-west-2")
	signatures := make(chan string, 1)
	queue, _ := fake(t, fakesqs.Behaviour{OnRequest: func(r *http.Request, _ []fakesqs.Entry) fakesqs.Fault {
		signatures <- r.Header.Get("Authorization")
		return fakesqs.Fault{}
	}})
	queue.URL = "https://sqs.eu-west-1.amazonaws.com/123456789012/events.fifo"
	sink := testkit.Must(sqs.New(sqs.Config{QueueURL: queue.URL, Endpoint: queue.Endpoint, RoleARN: role}))(t)
	sinkdriver.Connect(t, sink).Expect("accepted", sinkdriver.Events("a")...)
	if signature := <-signatures; !strings.Contains(signature, "Credential=ASSUMED/") || !strings.Contains(signature, "/eu-west-1/sqs/") {
		t.Error(signature)
	}
}
