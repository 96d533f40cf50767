package integration

import (
	"context"
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

type verdict struct {
	Expected, Missing, Extra, Repeated, Parked, Replayed int
	OutOfOrder                                           int `json:"out_of_order"`
	Dropped                                              int `json:"dropped_by_sink"`
	Older                                                int `json:"older_than_history"`
}

func (d *deployment) expectVerdict(status int, want verdict) string {
	d.t.Helper()
	verifier := d.expect(status, "verify", "app/s1", "--json")
	if got := decode[verdict](verifier); got != want {
		d.t.Fatalf("got %+v, want %+v", got, want)
	}
	return verifier.Output()
}

// onePartition returns a sink, and a function that writes a record with an id to its topic.
func onePartition(t *testing.T, settings ...string) (sink destination, topic string, forge func(id string)) {
	broker, topic := testbed.SharedKafka(t), testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(topic, 1, settings...))
	client := testbed.Own(kgo.NewClient(kgo.SeedBrokers(broker.Address)))(t)
	return destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: %s", broker.Address, topic)}, topic, func(id string) {
		record := &kgo.Record{Topic: topic, Key: []byte("a"), Headers: []kgo.RecordHeader{{Key: "id", Value: []byte(id)}}}
		testkit.Check(t, client.ProduceSync(t.Context(), record).FirstErr())
	}
}

func TestVerifyCatchesEachFault(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(string) string{"poll": polling, "wal": streaming} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sink, _, forge := onePartition(t)
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.configure(source(d.URL), sink)
			d.expect(0, "init")
			first := d.insert("a1", "b1")
			d.drain()
			skipped := d.insert("a2")
			d.expectVerdict(0, verdict{Expected: 2})

			forge(first[0].ID)
			d.expectVerdict(0, verdict{Expected: 2, Repeated: 1})

			d.expect(0, "checkpoint", "reset", "app/s1", "--to", "latest", "--yes")
			d.insert("a3")
			d.drain()
			testkit.Check(t, contains(d.expectVerdict(1, verdict{Expected: 4, Repeated: 1, Missing: 1}), `"missing":[{"id":"`+skipped[0].ID+`","aggregate_type":"flight","aggregate_id":"a"}]`))

			forge(skipped[0].ID)
			testkit.Check(t, contains(d.expectVerdict(1, verdict{Expected: 4, Repeated: 1, OutOfOrder: 1}), `/0 at 4"}]`))

			forge("invented")
			testkit.Check(t, contains(d.expectVerdict(1, verdict{Expected: 4, Repeated: 1, OutOfOrder: 1, Extra: 1}), `"extra":[{"id":"invented"`))
		})
	}
}

func TestVerifyFindsNoFaultBesideABusyRoute(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(string) string{"poll": polling, "wal": streaming} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sink := sharedTopic(t)
			sink.yaml += ", exactly_once: true"
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.configure(source(d.URL), sink)
			d.expect(0, "init")
			app, daemon := d.book(), d.daemon()
			for range 3 {
				daemon.awaitMore(100)
				if got := decode[verdict](d.expect(0, "verify", "app/s1", "--json")); got.Expected == 0 || got.Repeated > 0 {
					t.Fatalf("%+v", got)
				}
			}
			app.Close()
			d.drain()
			d.expectVerdict(0, verdict{Expected: len(testkit.Must(app.Bookings())(t))})
		})
	}
}

func TestVerifyExcusesWhatEitherSideDroppedByItsOwnRules(t *testing.T) {
	t.Parallel()
	sink, topic, _ := onePartition(t)
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.configure(polling(d.URL)+", start: latest, max_event_size: 1KiB", sink)
	d.expect(0, "init")
	d.insert("z1")
	d.drain()
	d.insert("a1", "a2", "a3")
	d.drain()
	d.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('flight', 'p', 'Large', to_jsonb(repeat('x', 2000)))")
	d.insert("p2", "a4")
	d.drain()
	d.expectVerdict(0, verdict{Expected: 6, Parked: 2})

	d.Exec("DELETE FROM outbox WHERE event_type IN ('z1', 'a1')")
	d.expect(0, "replay", "app/s1", "--from", "earliest", "--event-type", "a4")
	d.expectVerdict(0, verdict{Expected: 5, Parked: 2, Older: 1, Replayed: 1})

	testkit.Check(t, testbed.SharedKafka(t).Admin(func(ctx context.Context, admin *kadm.Client) error {
		_, err := admin.DeleteRecords(ctx, kadm.Offsets{topic: {0: {Topic: topic, At: 2}}})
		return err
	}))
	d.expectVerdict(0, verdict{Expected: 5, Parked: 2, Dropped: 1, Replayed: 1})

	d.Exec("DELETE FROM outbox")
	testkit.Check(t, contains(d.expect(1, "verify", "app/s1").Log(), "cannot audit app/s1: the source has kept none"))
}

func TestVerifyOnDynamo(t *testing.T) {
	t.Parallel()
	sink, _, forge := onePartition(t)
	d := newDynamoDeployment(t)
	stream := d.onFake(2, sink)
	stream.Book("a", "b", "a")
	d.drain()
	d.expectVerdict(0, verdict{Expected: 3})
	forge("invented")
	d.expectVerdict(1, verdict{Expected: 3, Extra: 1})
}
