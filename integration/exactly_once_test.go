package integration

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func transactionalTopic(t *testing.T) destination {
	topic := sharedTopic(t)
	topic.yaml += ", exactly_once: true"
	return topic
}

// leaderOf waits until one of two daemons is delivering, and returns its index.
func leaderOf(t *testing.T, daemons [2]*process) (leader int) {
	t.Helper()
	count := func(i int) float64 {
		value, _ := testbed.Metric(daemons[i].port, "relay_events_delivered_total") // It may still be starting.
		return value
	}
	before := [2]float64{count(0), count(1)}
	testkit.Eventually(t, "an instance delivers", func() bool {
		leader = 1 - leader
		return count(leader) > before[leader]
	})
	return leader
}

func TestExactlyOnceThroughTwentyKillsAndFreezes(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		topic := transactionalTopic(t)
		d := deployWith(t, source, "", topic)
		app, daemons := d.book(), [2]*process{d.daemon(), d.daemon()}
		// A commit is in doubt only for a few milliseconds, so some rounds aim at it.
		watcher := d.Session()
		inDoubt := func() (pending bool) {
			testkit.Check(t, watcher.Conn.QueryRow(t.Context(), "SELECT pending IS NOT NULL FROM relay.routes").Scan(&pending))
			return pending
		}
		doubts := 0
		for round := range 20 {
			leader := leaderOf(t, daemons)
			for deadline := time.Now().Add(testkit.Patience); round%4 < 3 && !inDoubt() && time.Now().Before(deadline); {
				continue
			}
			if daemons[leader].Signal([]syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP}[round%2]); inDoubt() {
				doubts++
			}
			daemons[1-leader].awaitMore(50)
			if daemons[leader].Signal(syscall.SIGCONT); round%2 == 0 {
				daemons[leader] = d.daemon()
			}
		}
		if repeated := d.audit(app, topic); repeated > 0 || doubts == 0 {
			t.Errorf("%d repeats; %d rounds left a commit in doubt", repeated, doubts)
		}
		t.Logf("%d rounds left a commit in doubt", doubts)
	})
}

func TestExactlyOnceWithParking(t *testing.T) {
	t.Parallel()
	broker, name := testbed.SharedKafka(t), testbed.Name(t)
	testkit.Check(t, broker.CreateTopic(name, 2, "max.message.bytes=2000"))
	topic := destination{
		fmt.Sprintf("type: kafka, brokers: [%q], topic: %s, exactly_once: true, compression: none", broker.Address, name),
		func() ([]testbed.Message, error) { return broker.Read(name) },
	}
	d := deploy(t, topic)
	d.Exec(`CREATE FUNCTION grow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.payload := to_jsonb(repeat(''x'', 3000)); RETURN NEW; END';
		CREATE TRIGGER grow BEFORE INSERT ON outbox FOR EACH ROW WHEN (NEW.seq % 97 = 0 AND NEW.seq < 1000) EXECUTE FUNCTION grow()`)
	app := d.book()
	for round := range 5 {
		daemon := d.daemon()
		if round < 2 {
			daemon.awaitMetric("relay_parked_events", atLeast(float64(100+100*round)))
		}
		daemon.awaitMore(30)
		if daemon.Stop(syscall.SIGKILL); round == 1 {
			testkit.Check(t, broker.SetMessageLimit(name, 100000))
		}
	}
	if repeated := d.audit(app, topic); repeated > 0 {
		t.Errorf("%d repeats", repeated)
	}
}

func TestExactlyOnceFromDynamoDB(t *testing.T) {
	t.Parallel()
	topic, d := transactionalTopic(t), newDynamoDeployment(t)
	d.onMoto("", topic)
	stop := d.keepWriting(10*time.Millisecond, func(n int) error { return d.put(fmt.Sprint("item", n%7)) })
	d.killRepeatedly(4, 20, func(int) {}, "s1")
	if stop(); d.auditAgainst(d.committed, topic) > 0 {
		t.Error("there are repeats")
	}
}
