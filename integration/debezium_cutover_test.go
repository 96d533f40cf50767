package integration

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

// guideBlocks returns the cut-over guide's code in one language.
func guideBlocks(t *testing.T, language string) (blocks []string) {
	guide := string(testkit.Must(os.ReadFile("../docs/guides/replacing-debezium.md"))(t))
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(guide, -1) {
		blocks = append(blocks, strings.ReplaceAll("\n"+match[1], "\n   ", "\n")) // They are in a list.
	}
	return blocks
}

// cutOverRival takes the guide's steps, with its config and its SQL, while twelve writers go on booking.
func cutOverRival(t *testing.T, server *testbed.Postgres) rival {
	const topic = "outbox.event.flight"
	d, broker := newDeployment(t, server), testbed.SharedKafka(t)
	testkit.Check(t, broker.CreateTopic(topic, 6))
	t.Cleanup(func() {
		testkit.Check(t, broker.Admin(func(ctx context.Context, admin *kadm.Client) error {
			_, err := admin.DeleteTopic(ctx, topic)
			return err
		}))
	})
	d.Exec(`CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text NOT NULL, type text NOT NULL, payload jsonb);
		CREATE VIEW outbox (id, aggregate_type, aggregate_id, event_type, payload) AS TABLE outboxevent`)
	settings := outboxRouter + converterSettings["string"] + "\ntable.include.list=public.outboxevent"
	return rival{"cut-over", testbed.Connector{Name: "debezium", Database: d.Database, Settings: settings}, func(t *testing.T, worker *testbed.Connect) {
		d, sql := d.in(t), guideBlocks(t, "sql")
		app := d.book()
		awaitBookings := func() {
			enough := app.Commits.Load() + 300
			testkit.Eventually(t, "more is booked", func() bool { return app.Commits.Load() > enough })
		}
		config := strings.NewReplacer("${DATABASE_URL}", d.URL, "localhost:9092", broker.Address).Replace(guideBlocks(t, "yaml")[0])
		testkit.Check(t, os.WriteFile(filepath.Join(d.dir, "relay.yaml"), []byte("listen: off\n"+config), 0o600))
		awaitBookings()
		d.expect(0, "init")
		testkit.Eventually(t, "Debezium passes relay's slot", func() bool { return testbed.Column[bool](d.Database, sql[0])[0] })
		testkit.Check(t, contains(d.expect(1, "run", "--drain").Log(), "stop Debezium's connector"))
		awaitBookings()

		testkit.Check(t, worker.StopConnector("debezium"))
		awaitBookings()
		daemon := d.daemon()
		daemon.awaitMore(1)
		daemon.awaitMetric("relay_events_delivered_total", atLeast(600))
		d.Exec(sql[1])
		daemon.awaitMore(100)
		daemon.stopCleanly()
		app.Close()
		d.drain()

		bookings, versions := testkit.Must(app.Bookings())(t), map[string]int64{}
		for _, booking := range bookings {
			versions[booking.ID] = booking.Version
		}
		deliveries, fromDebezium := testbed.Deliveries(testkit.Must(broker.Read(topic))(t)), 0
		for i, delivery := range deliveries {
			if delivery.Sequence == "" {
				fromDebezium++
			}
			deliveries[i].Sequence = fmt.Sprintf("%09d", versions[delivery.ID]) // Debezium sends none.
		}
		report := history.Check(bookings, deliveries)
		if t.Logf("%v; %d came from Debezium", report, fromDebezium); fromDebezium < 300 {
			t.Error("Debezium had hardly begun")
		}
		testkit.Check(t, report.Err())
	}}
}
