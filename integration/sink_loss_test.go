package integration

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/relay/relay/internal/testbed"
	"github.com/relay/relay/internal/testbed/fakeput"
)

func fakeBus(t *testing.T) (*fakeput.Service, destination) {
	bus := testbed.Own(fakeput.Start(fakeput.Behaviour{}))(t)
	return bus, destination{fmt.Sprintf("type: eventbridge, bus: %s, endpoint: %q", fakeput.Name, bus.Endpoint), bus.Read}
}

func TestDeletedBusLosesNothing(t *testing.T) {
	t.Parallel()
	for name, keys := range map[string]string{"cursor": "", "delete": ", progress: delete"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			bus, sink := fakeBus(t)
			d := deployWith(t, polling, keys, sink)
			committed, daemon := d.insert("a1"), d.daemon()
			daemon.awaitMetric("relay_events_delivered_total", atLeast(1))
			bus.Behave(fakeput.Behaviour{Deleted: true})
			committed = append(committed, d.insert("a2", "b1")...)
			daemon.awaitReadiness(http.StatusServiceUnavailable, "check that the bus exists")
			daemon.stopCleanly()
			bus.Behave(fakeput.Behaviour{})
			d.drain()
			d.judge(committed, testbed.Must(sink.read())(t))
		})
	}
}

func TestDrainFailsIfTheBusIsDeletedUnderIt(t *testing.T) {
	t.Parallel()
	for _, role := range []string{"sink", "dead-letter target"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			bus, onBus := fakeBus(t)
			d := newDeployment(t, testbed.SharedPostgres(t))
			sink := onBus
			if role != "sink" {
				d.pipelineKeys = "targets: {expired: {" + onBus.yaml + "}}"
				sink.yaml = printed.yaml + ", ttl: 1ms, dead_letter: expired"
			}
			d.configure(polling(d.URL), sink)
			d.expect(0, "init")
			committed := d.insert("a1")
			// The bus is there when relay connects, and gone before the first event.
			bus.Behave(fakeput.Behaviour{OnDescribe: func() fakeput.Fault {
				bus.Behave(fakeput.Behaviour{Deleted: true})
				return fakeput.Fault{}
			}})
			testbed.Check(t, contains(d.expect(1, "run", "--drain").Log(), "check that the bus exists"))
			bus.Behave(fakeput.Behaviour{})
			d.drain()
			d.expectNoRepeats(committed, onBus)
		})
	}
}
