package kafka_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
)

func TestNoRequestExceedsMaxRequestSize(t *testing.T) {
	const limit, partitions = 20_000, 6
	p := newTopic(t, fakeBroker(t), partitions)
	p.config.Compression, p.config.MaxRequestSize = "none", limit
	oversized := p.broker.Fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Count: -1, Observe: true, When: func(request kmsg.Request) bool {
		return len(kmsg.NewRequestFormatter(kmsg.FormatterClientID("relay")).AppendRequest(nil, request, 0)) > limit
	}})
	driver, events := p.connect(), sinkdriver.Events(make([]string, 50)...)
	for _, event := range events {
		event.Payload = make([]byte, 3000)
	}
	var calls sync.WaitGroup
	for partition := range int32(partitions) {
		calls.Go(func() {
			if last := driver.Publish(t.Context(), relay.Lane{Destination: p.config.Topic, Partition: partition}, events)[len(events)-1]; last.Err != nil {
				t.Error(last.Err)
			}
		})
	}
	if calls.Wait(); oversized.Hits() > 0 {
		t.Errorf("%d requests were too large", oversized.Hits())
	}
	events[1].Payload = make([]byte, limit)
	if err := driver.Expect("accepted rejected retry", events[:3]...)[1].Err; !strings.Contains(err.Error(), "max_request_size is 20000") {
		t.Error(err)
	}
	if count := len(testkit.Must(p.broker.Read(p.config.Topic))(t)); count != partitions*len(events)+1 {
		t.Errorf("the topic has %d records", count)
	}
}

func TestPolicyViolationOnProduceIsThrottling(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	driver, events := p.connect(), sinkdriver.Events("a", "a", "a")
	driver.Expect("accepted", events[0])
	p.failProduce(kerr.PolicyViolation, 1)
	driver.Expect("throttled retry", events[1:]...)
	driver.Expect("accepted", events[1:]...)
	p.expectLog("e1 e2 e3")
}

// refuseSetting makes the broker refuse to create a topic that has the setting.
func (p *topic) refuseSetting(name string, code *kerr.Error) {
	p.broker.Fake.ControlKey(int16(kmsg.CreateTopics), func(request kmsg.Request) (kmsg.Response, error, bool) {
		p.broker.Fake.KeepControl()
		create, _ := request.(*kmsg.CreateTopicsRequest)
		reply, _ := request.ResponseKind().(*kmsg.CreateTopicsResponse)
		reply.Topics = []kmsg.CreateTopicsResponseTopic{{Topic: create.Topics[0].Topic, ErrorCode: code.Code, ErrorMessage: new("cannot set " + name)}}
		return reply, nil, slices.ContainsFunc(create.Topics[0].Configs, func(setting kmsg.CreateTopicsRequestTopicConfig) bool { return setting.Name == name })
	})
}

func TestExactlyOnceStartsOnAServerlessCluster(t *testing.T) {
	for _, code := range []*kerr.Error{kerr.InvalidConfig, kerr.PolicyViolation} {
		p := newTopic(t, fakeBroker(t), 1)
		p.refuseSetting("segment.ms", code)
		driver, _ := p.connectTransactor()
		driver.Expect("accepted", sinkdriver.Events("a")...)

		p = newTopic(t, fakeBroker(t), 1)
		p.config.ExactlyOnce = true
		p.refuseSetting("cleanup.policy", code)
		if err := p.expectRefusal("cannot set cleanup.policy"); relay.ResultOf(err).Outcome != relay.Misconfigured {
			t.Errorf("%v is no halt", err)
		}
	}
}

func (p *topic) expectFinding(check string, level relay.Level, says string) {
	p.t.Helper()
	report := &relay.Report{}
	sink := p.sink().Features()
	sink.Check(p.t.Context(), report, relay.WriteOptions{Timeout: testkit.Patience})
	if !slices.ContainsFunc(report.Findings(), func(f relay.Finding) bool {
		return f.Check == check && f.Level == level && strings.Contains(fmt.Sprint(f), says)
	}) {
		p.t.Errorf("%+v", report.Findings())
	}
}

func TestDoctorDoesNotTakeAMissingMinInsyncReplicasForZero(t *testing.T) {
	p := securedTopic(t, kfake.NumBrokers(3))
	p.broker.Fake.ControlKey(int16(kmsg.DescribeConfigs), func(request kmsg.Request) (kmsg.Response, error, bool) {
		p.broker.Fake.KeepControl()
		asked, _ := request.(*kmsg.DescribeConfigsRequest)
		reply, _ := request.ResponseKind().(*kmsg.DescribeConfigsResponse)
		reply.Resources = []kmsg.DescribeConfigsResponseResource{{ResourceType: asked.Resources[0].ResourceType, ResourceName: asked.Resources[0].ResourceName}}
		return reply, nil, true
	})
	p.expectFinding("min_insync_replicas", relay.LevelSkipped, "reports no min.insync.replicas")
}

func TestRefusedProducerIDNamesThePrivilege(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	p.broker.Fake.ControlKey(int16(kmsg.InitProducerID), func(request kmsg.Request) (kmsg.Response, error, bool) {
		p.broker.Fake.KeepControl()
		reply, _ := request.ResponseKind().(*kmsg.InitProducerIDResponse)
		reply.ErrorCode = kerr.ClusterAuthorizationFailed.Code
		return reply, nil, true
	})
	p.expectFinding("idempotence", relay.LevelFailure, "kafka-cluster:WriteDataIdempotently")
	if err := p.connect().Expect("misconfigured", sinkdriver.Events("a")...)[0].Err; !strings.Contains(err.Error(), "WriteDataIdempotently") {
		t.Error(err)
	}
}
