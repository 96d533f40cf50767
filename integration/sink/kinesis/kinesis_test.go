package kinesis_test

import (
	"bytes"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/format"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/cloudtest"
	"github.com/relay/relay/integration/testbed/fakeput"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/kinesis"
	"github.com/relay/relay/sink/sinktest"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestConformanceOnTheEmulator(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject {
		emulator := testbed.SharedKinesalite(t)
		name, proxy := emulator.NewStream(t, 3), testbed.Own(testbed.StartProxy(emulator.Port))(t)
		return sinktest.Subject{
			Sink: testkit.Must(kinesis.New(kinesis.Config{Stream: name, Endpoint: "http://" + testbed.Loopback(proxy.Port)}))(t),
			Read: sinkdriver.Reader(func() ([]testbed.Message, error) { return emulator.Read(name) }),
			Hang: proxy.Hang, TooLarge: 1 << 20,
		}
	})
}

func fake(t *testing.T, formatName string, behaviour fakeput.Behaviour) (*fakeput.Service, relay.Sink) {
	service := testbed.Own(fakeput.Start(behaviour))(t)
	config := kinesis.Config{Stream: "arn:aws:kinesis:eu-west-1:123456789012:stream/" + fakeput.Name, Endpoint: service.Endpoint, Keys: format.Keys{Format: formatName}}
	return service, testkit.Must(kinesis.New(config))(t)
}

func TestConformanceUnderAWSRules(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject {
		service, sink := fake(t, "", fakeput.Behaviour{})
		return sinktest.Subject{
			Sink: sink, Read: sinkdriver.Reader(service.Read), Hang: service.Hang, TooLarge: 1 << 20, RetriesStoredOnce: true,
			Skip: []string{"Reread"}, // This server has no shards.
		}
	})
}

func TestEveryEntryOfAReplyIsRead(t *testing.T) {
	_, sink := fake(t, "", fakeput.Behaviour{OnEntry: func(entry fakeput.Entry) string { return strings.TrimPrefix(entry.PartitionKey, "fine") }})
	driver := sinkdriver.Connect(t, sink)
	driver.Expect("throttled accepted retry retry accepted", sinkdriver.Events("ProvisionedThroughputExceededException", "fine", "InternalFailure", fakeput.Blank, "fine")...)
	// Results are positional, so with one left out none can be believed.
	driver.Expect("retry", sinkdriver.Events(fakeput.Omit, "fine")...)
}

func TestFailedCallIsClassifiedAndNotRepeated(t *testing.T) {
	t.Setenv("AWS_MAX_ATTEMPTS", "5")
	for fault, outcome := range map[fakeput.Fault]string{
		{Code: "InternalFailureException", Status: 500}:                             "retry",
		{Code: "ResourceInUseException", Status: 400}:                               "retry",
		{Code: "ProvisionedThroughputExceededException", Status: 400}:               "throttled",
		{Code: "LimitExceededException", Status: 400}:                               "throttled",
		{Code: "KMSThrottlingException", Status: 400}:                               "throttled",
		{Code: "KMSDisabledException", Status: 400}:                                 "misconfigured",
		{Code: "AccessDeniedException", Status: 400}:                                "misconfigured",
		{Code: "ResourceNotFoundException", Status: 400}:                            "misconfigured",
		{Code: "InvalidArgumentException", Status: 400, Message: "wrong StreamARN"}: "misconfigured",
	} {
		service, sink := fake(t, "", fakeput.Behaviour{OnPut: func(*http.Request, []fakeput.Entry) fakeput.Fault { return fault }})
		if sinkdriver.Connect(t, sink).Expect(outcome, sinkdriver.Events("a", "b")...); service.Puts() != 1 {
			t.Errorf("%s: %d requests for one call", fault.Code, service.Puts())
		}
	}
}

func TestStreamThatMayNotBeDescribed(t *testing.T) {
	_, sink := fake(t, "", fakeput.Behaviour{
		MaxRecordKiB: 1, // Which the sink then learns only from the refusal of a whole request.
		OnDescribe:   func() fakeput.Fault { return fakeput.Fault{Code: "AccessDeniedException", Status: 400} },
	})
	driver, events := sinkdriver.Connect(t, sink), sinkdriver.Events("a", "b", "c")
	events[1].Payload = make([]byte, 2000)
	if driver.Expect("accepted rejected accepted", events...); !driver.Warned("unknown_stream_settings") {
		t.Error("no warning")
	}
}

func TestSettingsAreReadAgain(t *testing.T) {
	testbed.Set(t, &awsx.RecheckEvery, 0)
	service, sink := fake(t, "raw", fakeput.Behaviour{Distribution: "USER_PARTITION_KEY"})
	driver, events := sinkdriver.Connect(t, sink), sinkdriver.Events("a", "b")
	events[0].Payload, events[1].Payload = make([]byte, 1<<20-len("a")), make([]byte, 1<<20)
	driver.Expect("accepted rejected", events...)

	service.Behave(fakeput.Behaviour{MaxRecordKiB: 10 << 10})
	events[0].Payload, events[1].Payload = make([]byte, 6<<20), make([]byte, 6<<20)
	driver.Expect("accepted", events...)

	service.Behave(fakeput.Behaviour{Distribution: "AUTO"})
	driver.Expect("misconfigured", sinkdriver.Events("a")...)
	sinkdriver.ExpectNoConnection(t, sink, relay.Misconfigured, "ignores partition keys")
}

func TestRawRecordsAndUnfitKeys(t *testing.T) {
	service, sink := fake(t, "raw", fakeput.Behaviour{})
	long := strings.Repeat("é", 256)
	driver, events := sinkdriver.Connect(t, sink), sinkdriver.Events("a key", long, long+"a", long+"b", "")
	events[1].Payload = nil
	driver.Expect("accepted", events...)
	stored := service.Stored()
	slices.Reverse(stored)
	const sha256OfNothing = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
	if stored[0].PartitionKey != "a key" || stored[1].PartitionKey != long || stored[2].PartitionKey == stored[3].PartitionKey || stored[4].PartitionKey != sha256OfNothing {
		t.Errorf("keys: %+v", stored)
	}
	if !bytes.Equal(stored[0].Data, events[0].Payload) || len(stored[1].Data) != 0 || !driver.Warned("no_event_id") {
		t.Errorf("data %q and %q; warned: %v", stored[0].Data, stored[1].Data, driver.Warned("no_event_id"))
	}
	_, _, err := driver.Reread(events[0])
	sinkdriver.ExpectError(t, err, relay.Retry, "cannot be audited")
}

func TestCloudEventsAreReadByTheSDK(t *testing.T) {
	service, sink := fake(t, "cloudevents", fakeput.Behaviour{})
	driver := sinkdriver.Connect(t, sink)
	for i, each := range cloudtest.Cases() {
		driver.Expect("accepted", each.Event)
		each.Check(t, "structured", "ce-", testbed.Message{Headers: map[string]string{"content-type": "application/cloudevents+json"}, Body: service.Stored()[i].Data})
	}
}

func TestBadSettings(t *testing.T) {
	sinkdriver.ExpectBadKeys(t, kinesis.New, map[string][]kinesis.Config{
		"stream":   {{}, {Stream: "a/b"}, {Stream: "arn:aws:sns:eu-west-1:123456789012:s"}},
		"endpoint": {{Stream: "s", Endpoint: "127.0.0.1:4567"}},
		"format":   {{Stream: "s", Keys: format.Keys{Format: "xml"}}},
	})
	_, sink := fake(t, "", fakeput.Behaviour{Deleted: true})
	sinkdriver.ExpectNoConnection(t, sink, relay.Misconfigured, "check that the stream exists")
}
