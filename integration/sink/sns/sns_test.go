package sns_test

import (
	"bytes"
	"cmp"
	"net/http"
	"strings"
	"testing"

	"github.com/relay/relay/format"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/cloudtest"
	"github.com/relay/relay/integration/testbed/fakesqs"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/sinktest"
	"github.com/relay/relay/sink/sns"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func emulated(t *testing.T, suffix string) sinktest.Subject {
	emulator := testbed.SharedSQS(t)
	arn, queue := emulator.NewTopic(t, suffix)
	proxy := testbed.Own(testbed.StartProxy(emulator.Port))(t)
	return sinktest.Subject{
		Sink: testkit.Must(sns.New(sns.Config{TopicARN: arn, Endpoint: "http://" + testbed.Loopback(proxy.Port)}))(t),
		Read: sinkdriver.Reader(func() ([]testbed.Message, error) { return emulator.Consume(queue) }),
		Hang: proxy.Hang, TooLarge: 256 << 10, Avoid: []string{"😀"}, Deduplicates: suffix != "",
	}
}

func TestConformanceOnTheEmulator(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject { return emulated(t, ".fifo") })
}

func TestConformanceOfAStandardTopic(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject {
		subject := emulated(t, "")
		subject.Events = 80 // Its order is only the emulator's.
		return subject
	})
}

func fake(t *testing.T, name string, behaviour fakesqs.Behaviour) (*fakesqs.Topic, relay.Sink) {
	server := testbed.Own(fakesqs.StartTopic(name, behaviour))(t)
	return server, testkit.Must(sns.New(sns.Config{TopicARN: server.ARN, Endpoint: server.Endpoint}))(t)
}

func TestConformanceUnderAWSRules(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject {
		server, sink := fake(t, "events.fifo", fakesqs.Behaviour{})
		return sinktest.Subject{Sink: sink, Read: sinkdriver.Reader(server.Read), TooLarge: 256 << 10, RetriesStoredOnce: true, Hang: func() func() {
			server.Behave(fakesqs.Behaviour{OnRequest: fakesqs.Hang})
			return func() { server.Behave(fakesqs.Behaviour{}) }
		}}
	})
}

func TestDeduplicationDropsRetriesButNotReplays(t *testing.T) {
	sinkdriver.ExpectScopedDeduplication(t, emulated(t, ".fifo"))
}

func TestStandardTopicGetsAWarningAndNoDeduplicationID(t *testing.T) {
	_, sink := fake(t, "events", fakesqs.Behaviour{})
	driver := sinkdriver.Connect(t, sink)
	if driver.Expect("accepted", sinkdriver.Events("a")...); !driver.Warned("unordered_topic") {
		t.Error("no warning")
	}
}

func TestEveryEntryOfAReplyIsRead(t *testing.T) {
	_, sink := fake(t, "events.fifo", fakesqs.Behaviour{OnEntry: func(entry fakesqs.Entry) fakesqs.Fault {
		return map[string]fakesqs.Fault{
			"b": {Code: "InternalError", Status: 500},
			"c": {Unmentioned: true},
			"d": {Code: "Throttled", Status: 400},
			"e": {Code: "InvalidParameter", Status: 400},
			"f": {Code: "KMSDisabled", Status: 400},
			"g": {Code: "Unheard", Status: 400},
			"h": {Code: "Unheard", Status: 500},
		}[entry.Group]
	}})
	sinkdriver.Connect(t, sink).Expect("accepted retry retry throttled rejected misconfigured misconfigured retry accepted", sinkdriver.Events(strings.Fields("a b c d e f g h i")...)...)
}

func TestFailedCallIsClassifiedAndNotRepeated(t *testing.T) {
	t.Setenv("AWS_MAX_ATTEMPTS", "5")
	for fault, outcome := range map[fakesqs.Fault]string{
		{Code: "InternalError", Status: 500}:                                            "retry",
		{Code: "ExpiredToken", Status: 403}:                                             "broken",
		{Code: "Throttled", Status: 429}:                                                "throttled",
		{Code: "KMSThrottling", Status: 400}:                                            "throttled",
		{Code: "AuthorizationError", Status: 403, Message: "not authorized to perform"}: "misconfigured",
		{Code: "NotFound", Status: 404}:                                                 "misconfigured",
		{Code: "InvalidParameter", Status: 400, Message: "Invalid parameter: TopicArn"}: "misconfigured",
	} {
		t.Run(fault.Code, func(t *testing.T) {
			server, sink := fake(t, "events.fifo", fakesqs.Behaviour{OnRequest: func(*http.Request, []fakesqs.Entry) fakesqs.Fault { return fault }})
			if sinkdriver.Connect(t, sink).Expect(outcome, sinkdriver.Events("a", "b")...); server.Requests() != 1 {
				t.Errorf("%d requests for one call", server.Requests())
			}
		})
	}
}

func TestRefusedBatchIsSplitToFindTheOffender(t *testing.T) {
	server, sink := fake(t, "events.fifo", fakesqs.Behaviour{HideAttributes: true, OnRequest: func(_ *http.Request, entries []fakesqs.Entry) fakesqs.Fault {
		for _, entry := range entries {
			if entry.Group == "d" {
				return fakesqs.Fault{Code: "ParameterValueInvalid", Status: 400}
			}
		}
		return fakesqs.Fault{}
	}})
	driver := sinkdriver.Connect(t, sink)
	driver.Expect("accepted accepted accepted rejected accepted", sinkdriver.Events("a", "b", "c", "d", "e")...)
	if got := sinkdriver.IDs(testkit.Must(server.Read())(t)); got != "e1 e2 e3 e5" || !driver.Warned("unknown_size_limit") {
		t.Errorf("%s arrived; warned that the limit is unknown: %v", got, driver.Warned("unknown_size_limit"))
	}
}

func TestTopicsLimitCoversTheBatchAndMayRise(t *testing.T) {
	testbed.Set(t, &awsx.RecheckEvery, 0)
	server, sink := fake(t, "events.fifo", fakesqs.Behaviour{})
	driver, events := sinkdriver.Connect(t, sink), sinkdriver.Events("a", "b", "c", "d")
	for _, event := range events {
		event.Payload = make([]byte, 80_000) // A third more in base64.
	}
	events[3].Payload = bytes.Repeat([]byte("x"), 300_000)
	if driver.Expect("accepted accepted accepted rejected", events...); server.Requests() != 2 {
		t.Errorf("%d requests, want 2", server.Requests())
	}
	server.Behave(fakesqs.Behaviour{MaxMessageSize: 1 << 20})
	driver.Expect("accepted", events[3])
}

func TestCloudEventsAreReadByTheSDK(t *testing.T) {
	for _, mode := range []string{"", "binary"} {
		server, _ := fake(t, "events.fifo", fakesqs.Behaviour{})
		config := sns.Config{TopicARN: server.ARN, Endpoint: server.Endpoint, Keys: format.Keys{Format: "cloudevents", CloudEvents: format.CloudEvents{Mode: mode}}}
		driver := sinkdriver.Connect(t, testkit.Must(sns.New(config))(t))
		for i, each := range cloudtest.Cases() {
			driver.Expect("accepted", each.Event)
			each.Check(t, cmp.Or(mode, "structured"), "ce_", testkit.Must(server.Read())(t)[i])
		}
	}
}

func TestSignsForTheTopicsRegion(t *testing.T) {
	t.Setenv("AWS_REGION", "us-west-2")
	signatures := make(chan string, 1)
	_, sink := fake(t, "events.fifo", fakesqs.Behaviour{OnRequest: func(r *http.Request, _ []fakesqs.Entry) fakesqs.Fault {
		signatures <- r.Header.Get("Authorization")
		return fakesqs.Fault{}
	}})
	sinkdriver.Connect(t, sink).Expect("accepted", sinkdriver.Events("a")...)
	if signature := <-signatures; !strings.Contains(signature, "/eu-west-1/sns/") {
		t.Error(signature)
	}
}

func TestBadSettings(t *testing.T) {
	server, _ := fake(t, "events", fakesqs.Behaviour{})
	sinkdriver.ExpectBadKeys(t, sns.New, map[string][]sns.Config{
		"topic_arn": {{}, {TopicARN: "events"}, {TopicARN: "arn:aws:sqs:eu-west-1:123456789012:events"}, {TopicARN: server.ARN + ":subscription"}},
		"region":    {{TopicARN: server.ARN, Region: "us-east-1"}},
		"endpoint":  {{TopicARN: server.ARN, Endpoint: "http://user:" + sinkdriver.Secret + "@127.0.0.1"}},
		"role_arn":  {{TopicARN: server.ARN, RoleARN: "relay"}},
		"format":    {{TopicARN: server.ARN, Keys: format.Keys{Format: "xml"}}},
	})
	missing := testkit.Must(sns.New(sns.Config{TopicARN: server.ARN + "-missing", Endpoint: server.Endpoint}))(t)
	sinkdriver.ExpectNoConnection(t, missing, relay.Misconfigured, "check that the topic exists")
}
