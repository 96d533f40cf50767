package integration

import (
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/browser"
	"github.com/relay/relay/internal/testkit"
)

// proxyTo returns a proxy in front of an emulator, and the proxy's endpoint.
func proxyTo(t *testing.T, endpoint string) (*testbed.Proxy, string) {
	port := testkit.Must(strconv.Atoi(testkit.Must(url.Parse(endpoint))(t).Port()))(t)
	proxy := testbed.Own(testbed.StartProxy(port))(t)
	return proxy, "http://" + testbed.Loopback(proxy.Port)
}

// expectDoctorFinds runs the doctor command that the page offers, which must fail with the cause.
func (d *deployment) expectDoctorFinds(tab *browser.Tab, causes ...string) {
	d.t.Helper()
	output, err := d.runFromPage(tab, "relay doctor")
	for _, cause := range causes {
		if err == nil || !regexp.MustCompile(cause).MatchString(output) {
			d.t.Fatalf("doctor ended with %v, and should fail with %q:\n%s", err, cause, output)
		}
	}
}

func TestPageAdviceForAKafkaTopicThatIsGone(t *testing.T) {
	t.Parallel()
	broker, topic := testbed.SharedKafka(t), testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(topic, 1))
	d := deploy(t, destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: %s, timeout: 1s, backoff: {max: 200ms}", broker.Address, topic)})
	daemon := d.daemon()
	tab := daemon.page()
	d.insert("a1")
	daemon.awaitMetric("relay_events_delivered_total", equals(1))
	tab.Await("#overview", "Every route is healthy")

	testkit.Check(t, broker.DeleteTopic(topic))
	// The broker may take a few more events before it has dropped the partition.
	written := 1.0
	daemon.awaitRoute(func(s routeStatus) bool {
		d.insert("a2")
		written++
		return !s.healthy()
	})
	tab.Await("#route .problem.critical", topic)
	d.expectDoctorFinds(tab, `FAIL +topic .*`+topic)

	testkit.Check(t, broker.CreateTopic(topic, 1))
	daemon.awaitMetric("relay_events_delivered_total", equals(written))
	tab.Await("#overview", "Every route is healthy")
}

func TestPageAdviceForAnSQSThatIsDown(t *testing.T) {
	t.Parallel()
	emulator := testbed.SharedSQS(t)
	queue := testkit.Must(emulator.CreateQueue(testbed.Name(t) + ".fifo"))(t)
	proxy, endpoint := proxyTo(t, emulator.Endpoint)
	d := deploy(t, destination{yaml: fmt.Sprintf("type: sqs, queue_url: %q, endpoint: %q, backoff: {base: 10ms, max: 200ms}", queue, endpoint)})
	daemon := d.daemon()
	tab := daemon.page()
	tab.Await("#overview", "Every route is healthy")

	proxy.Set(testbed.Refusing)
	d.insert("a1")
	tab.Await("#route", "The sink is failing", endpoint)
	d.awaitStatus("the leader has reported it", func(s routeStatus) bool { return s.lists("breaker_open") })
	d.expectDoctorFinds(tab, `FAIL +breaker_open .*`+endpoint, `FAIL +connection `)
	d.paste(tab, "relay pause")
	tab.Await("#route", "Paused by an operator")

	proxy.Set(testbed.Healthy)
	d.paste(tab, "relay resume")
	daemon.awaitMetric("relay_events_delivered_total", equals(1))
	tab.Await("#overview", "Every route is healthy")
}

func TestPageAdviceForADynamoDBThatIsDown(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	proxy, endpoint := proxyTo(t, d.moto.Endpoint)
	d.configure(d.source("dynamodb-streams", d.table, endpoint, ", empty_pages: 3"), printed)
	d.expect(0, "init")
	daemon := d.daemon()
	tab := daemon.page()
	tab.Await("#overview", "Every route is healthy")

	proxy.Set(testbed.Refusing)
	testkit.Check(t, d.put("a"))
	tab.Await("#route", "Cannot reach its source or sink", endpoint)
	tab.Await("#overview", "unknown")
	d.expectDoctorFinds(tab, `FAIL .*`+endpoint)

	proxy.Set(testbed.Healthy)
	daemon.awaitMetric("relay_events_delivered_total", atLeast(1))
	tab.Await("#overview", "Every route is healthy")
}
