package eventbridge_test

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
	"github.com/relay/relay/sink/eventbridge"
	"github.com/relay/relay/sink/sinktest"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestConformanceOnTheEmulator(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject {
		emulator := testbed.SharedMoto(t)
		name, read := emulator.NewBus(t, `{"source": ["relay"]}`)
		proxy := testbed.Own(testbed.StartProxy(emulator.Port))(t)
		// moto fails on a quote in a detail-type.
		config := eventbridge.Config{Bus: name, DetailType: "{aggregate_type}", Endpoint: "http://" + testbed.Loopback(proxy.Port)}
		return sinktest.Subject{
			Sink: testkit.Must(eventbridge.New(config))(t),
			Read: sinkdriver.Reader(read), Hang: proxy.Hang, TooLarge: 1 << 20, Events: 80,
			Avoid: []string{"12345678901234567890"}, // moto rounds long numbers.
		}
	})
}

func fake(t *testing.T, config eventbridge.Config, behaviour fakeput.Behaviour) (*fakeput.Service, relay.Sink) {
	service := testbed.Own(fakeput.Start(behaviour))(t)
	config.Bus, config.Endpoint = fakeput.Name, service.Endpoint
	return service, testkit.Must(eventbridge.New(config))(t)
}

func TestConformanceUnderAWSRules(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject {
		service, sink := fake(t, eventbridge.Config{}, fakeput.Behaviour{})
		return sinktest.Subject{
			Sink: sink, Read: sinkdriver.Reader(service.Read), Hang: service.Hang, TooLarge: 1 << 20, RetriesStoredOnce: true,
			Discard: func() { service.Behave(fakeput.Behaviour{Deleted: true}) },
		}
	})
}

func TestRulesMatchSourceTypeAndPayload(t *testing.T) {
	emulator := testbed.SharedMoto(t)
	name, read := emulator.NewBus(t, `{"source": ["com.example"], "detail-type": ["flight.Booked"], "detail": {"payload": {"n": [1, 2]}}}`)
	config := eventbridge.Config{Bus: name, Endpoint: emulator.Endpoint, Source: "com.example", DetailType: "{aggregate_type}.{event_type}"}
	events := sinkdriver.Events("a", "b", "c")
	events[0].Type = "Cancelled"
	sinkdriver.Connect(t, testkit.Must(eventbridge.New(config))(t)).Expect("accepted", events...)
	if got := sinkdriver.IDs(testkit.Must(read())(t)); got != "e2" {
		t.Errorf("the rule matched %q", got)
	}
}

// typed makes an event of each type, each of its own aggregate.
func typed(types ...string) []*relay.Event {
	events := sinkdriver.Events(types...)
	for _, event := range events {
		event.Type = event.AggregateID
	}
	return events
}

func TestEveryEntryOfAReplyIsRead(t *testing.T) {
	_, sink := fake(t, eventbridge.Config{}, fakeput.Behaviour{OnEntry: func(entry fakeput.Entry) string { return strings.TrimPrefix(entry.DetailType, "fine") }})
	driver := sinkdriver.Connect(t, sink)
	driver.Expect("retry accepted throttled rejected misconfigured misconfigured retry retry accepted",
		typed("InternalFailure", "fine", "ThrottlingException", "MalformedDetail", "NotAuthorizedForSourceException", "AccessDeniedException", "Unheard", fakeput.Blank, "fine")...)
	// Results are positional, so with one left out none can be believed.
	driver.Expect("retry", typed(fakeput.Omit, "fine")...)
}

func TestFailedCallIsClassifiedAndNotRepeated(t *testing.T) {
	t.Setenv("AWS_MAX_ATTEMPTS", "5")
	for fault, outcome := range map[fakeput.Fault]string{
		{Code: "InternalException", Status: 500}:           "retry",
		{Code: "ThrottlingException", Status: 400}:         "throttled",
		{Code: "AccessDeniedException", Status: 400}:       "misconfigured",
		{Code: "UnrecognizedClientException", Status: 400}: "misconfigured",
		{Code: "ExpiredTokenException", Status: 400}:       "broken",
	} {
		service, sink := fake(t, eventbridge.Config{}, fakeput.Behaviour{OnPut: func(*http.Request, []fakeput.Entry) fakeput.Fault { return fault }})
		if sinkdriver.Connect(t, sink).Expect(outcome, sinkdriver.Events("a", "b")...); service.Puts() != 1 {
			t.Errorf("%s: %d requests for one call", fault.Code, service.Puts())
		}
	}
}

func TestRefusedBatchIsSplitToFindTheOffender(t *testing.T) {
	_, sink := fake(t, eventbridge.Config{}, fakeput.Behaviour{OnPut: func(_ *http.Request, entries []fakeput.Entry) fakeput.Fault {
		if slices.ContainsFunc(entries, func(entry fakeput.Entry) bool { return entry.DetailType == "b" }) {
			return fakeput.Fault{Code: "ValidationException", Status: 400}
		}
		return fakeput.Fault{}
	}})
	sinkdriver.Connect(t, sink).Expect("accepted rejected accepted", typed("a", "b", "c")...)
}

func TestMissingBusSwallowsNothing(t *testing.T) {
	testbed.Set(t, &awsx.RecheckEvery, 0)
	service, sink := fake(t, eventbridge.Config{}, fakeput.Behaviour{})
	driver, events := sinkdriver.Connect(t, sink), sinkdriver.Events("a")
	service.Behave(fakeput.Behaviour{OnDescribe: func() fakeput.Fault { return fakeput.Fault{Code: "ThrottlingException", Status: 400} }})
	driver.Expect("accepted", events...)
	service.Behave(fakeput.Behaviour{Deleted: true})
	driver.Expect("misconfigured", events...)
	sinkdriver.ExpectNoConnection(t, sink, relay.Misconfigured, "check that the bus exists")
	service.Behave(fakeput.Behaviour{})
	driver.Expect("accepted", events...)
}

func TestEventsAreConfirmedOnlyByTheBusThatTookThem(t *testing.T) {
	testbed.Set(t, &awsx.ConfirmEvery, 0)
	service, sink := fake(t, eventbridge.Config{}, fakeput.Behaviour{Created: 1})
	driver := sinkdriver.Connect(t, sink)
	confirm := func(behaviour fakeput.Behaviour, want relay.Outcome) {
		t.Helper()
		service.Behave(behaviour)
		if err := driver.Writer.Features().Confirm(t.Context()); relay.ResultOf(err).Outcome != want {
			t.Fatalf("got %v, want %s", err, want)
		}
	}
	throttling := fakeput.Behaviour{OnDescribe: func() fakeput.Fault { return fakeput.Fault{Code: "ThrottlingException", Status: 400} }}
	driver.Expect("accepted", sinkdriver.Events("a")...)
	confirm(throttling, relay.Throttled)
	confirm(fakeput.Behaviour{Deleted: true}, relay.Misconfigured)
	confirm(fakeput.Behaviour{Created: 2}, relay.Broken)
	confirm(fakeput.Behaviour{Created: 1}, relay.Accepted)
	// With no new events there is nothing to ask.
	confirm(throttling, relay.Accepted)
}

func TestBusThatMayNotBeDescribed(t *testing.T) {
	denying := fakeput.Behaviour{OnDescribe: func() fakeput.Fault { return fakeput.Fault{Code: "AccessDeniedException", Status: 400} }}
	_, sink := fake(t, eventbridge.Config{}, denying)
	sinkdriver.ExpectNoConnection(t, sink, relay.Misconfigured, "events:DescribeEventBus, or set skip_bus_check")
	_, sink = fake(t, eventbridge.Config{SkipBusCheck: true}, denying)
	sinkdriver.Connect(t, sink).Expect("accepted", sinkdriver.Events("a")...)
}

func TestRawDetailMustBeAnObject(t *testing.T) {
	service, sink := fake(t, eventbridge.Config{Keys: format.Keys{Format: "raw"}}, fakeput.Behaviour{})
	driver, events := sinkdriver.Connect(t, sink), sinkdriver.Events("a", "b", "c", "d", "e")
	events[1].Payload, events[2].Payload, events[3].Payload, events[4].Payload = nil, []byte(" [1]"), []byte("{"), []byte("{\"s\":\"\xff\"}")
	results := driver.Expect("accepted rejected", events...)
	sinkdriver.ExpectError(t, results[2].Err, relay.Rejected, "use format: envelope")
	if got := service.Stored()[0]; got.Source != "relay" || got.DetailType != "Booked" || got.Detail != `{"n":1}` || int64(got.Time) != events[0].Time.Unix() || !driver.Warned("no_event_id") {
		t.Errorf("got %+v; warned: %v", got, driver.Warned("no_event_id"))
	}
}

func TestSizeIsCountedAsAWSDoes(t *testing.T) {
	service, sink := fake(t, eventbridge.Config{Keys: format.Keys{Format: "raw"}}, fakeput.Behaviour{})
	const largest = 1<<20 - 1 - 14 - len("relay"+"Booked")
	events := sinkdriver.Events("a", "b", "c")
	for i, size := range []int{largest, largest + 1} {
		events[i].Payload = append([]byte("{}"), bytes.Repeat([]byte(" "), size-2)...)
	}
	if sinkdriver.Connect(t, sink).Expect("accepted rejected accepted", events...); service.Puts() != 2 {
		t.Errorf("%d requests, want 2", service.Puts())
	}
}

func TestCloudEventsAreReadByTheSDK(t *testing.T) {
	service, sink := fake(t, eventbridge.Config{Keys: format.Keys{Format: "cloudevents"}}, fakeput.Behaviour{})
	driver := sinkdriver.Connect(t, sink)
	for i, each := range cloudtest.Cases() {
		driver.Expect("accepted", each.Event)
		each.Check(t, "structured", "ce-", testbed.Message{Headers: map[string]string{"content-type": "application/cloudevents+json"}, Body: []byte(service.Stored()[i].Detail)})
	}
}

func TestBadSettings(t *testing.T) {
	sinkdriver.ExpectBadKeys(t, eventbridge.New, map[string][]eventbridge.Config{
		"bus":              {{}, {Bus: "a bus"}, {Bus: "arn:aws:events:eu-west-1:123456789012:event-busv2/b/1"}},
		"source":           {{Bus: "b", Source: "aws.ec2"}, {Bus: "b", Source: strings.Repeat("s", 257)}},
		"detail_type":      {{Bus: "b", DetailType: "{type}"}, {Bus: "b", DetailType: strings.Repeat("t", 129)}},
		"region":           {{Bus: "arn:aws:events:eu-west-1:123456789012:event-bus/b", Region: "us-east-1"}},
		"cloudevents.mode": {{Bus: "b", Keys: format.Keys{Format: "cloudevents", CloudEvents: format.CloudEvents{Mode: "binary"}}}},
	})
	service, _ := fake(t, eventbridge.Config{}, fakeput.Behaviour{})
	t.Setenv("AWS_ENDPOINT_URL", service.Endpoint)
	sinkdriver.ExpectNoConnection(t, testkit.Must(eventbridge.New(eventbridge.Config{Bus: fakeput.Name}))(t), relay.Misconfigured, "no AWS region")
}
