package integration

import (
	"fmt"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/history"
)

type attributes = map[string]types.AttributeValue

func text(value string) types.AttributeValue { return &types.AttributeValueMemberS{Value: value} }

// dynamoDeployment has a table on moto, and a state table of its own.
type dynamoDeployment struct {
	*deployment
	moto              *testbed.Moto
	table, stateTable string
	committed         []history.Event
	versions          map[string]int64
}

func newDynamoDeployment(t *testing.T) *dynamoDeployment {
	moto := testbed.SharedMoto(t)
	return &dynamoDeployment{
		deployment: &deployment{t: t, dir: t.TempDir()},
		moto:       moto, table: moto.NewTable(t, "id"), stateTable: testbed.Name(t), versions: map[string]int64{},
	}
}

// source polls quickly. The further keys begin with a comma.
func (d *dynamoDeployment) source(kind, table, endpoint, further string) string {
	return fmt.Sprintf("type: %s, table: %s, endpoint: %q, state_table: %s, poll_interval: 200ms%s", kind, table, endpoint, d.stateTable, further)
}

func (d *dynamoDeployment) onMoto(further string, sinks ...destination) {
	d.configure(d.source("dynamodb-streams", d.table, d.moto.Endpoint, ", empty_pages: 3"+further), sinks...)
	d.expect(0, "init")
}

func (d *dynamoDeployment) onFake(shards int, sinks ...destination) *fakestreams.Stream {
	stream := testbed.Own(fakestreams.Start(fakestreams.Options{Shards: shards, Others: d.moto.Endpoint}))(d.t)
	d.configure(d.source("dynamodb-streams", fakestreams.Table, stream.Endpoint, ", empty_pages: 3"), sinks...)
	d.expect(0, "init")
	return stream
}

// next commits an item's next version to the history.
func (d *dynamoDeployment) next(key string) history.Event {
	event := history.Event{ID: key + "-" + strconv.FormatInt(d.versions[key], 10), Aggregate: key, Version: d.versions[key]}
	d.versions[key]++
	d.committed = append(d.committed, event)
	return event
}

// put writes an item on moto with its next event.
func (d *dynamoDeployment) put(key string) error {
	event := attributes{"id": text(d.next(key).ID), "event_type": text("Booked"), "payload": text("{}")}
	_, err := d.moto.Client.PutItem(d.t.Context(), &dynamodb.PutItemInput{
		TableName: &d.table, Item: attributes{"id": text(key), "outbox": &types.AttributeValueMemberM{Value: event}},
	})
	return err
}

// keepWriting calls write with 0, 1, 2 and so on, until the function that it returns is called.
func (d *dynamoDeployment) keepWriting(pause time.Duration, write func(int) error) (stop func()) {
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for n := 0; backoff.Sleep(d.t.Context(), pause); n++ {
			select {
			case <-stopping:
				return
			default:
			}
			if err := write(n); err != nil && d.t.Context().Err() == nil {
				d.t.Error(err)
			}
		}
	}()
	stop = sync.OnceFunc(func() { close(stopping); <-stopped })
	d.t.Cleanup(stop)
	return stop
}

func (d *dynamoDeployment) awaitStoredProgress() {
	d.t.Helper()
	stored := func() (all string) {
		for _, item := range testkit.Must(d.moto.Client.Scan(d.t.Context(), &dynamodb.ScanInput{TableName: &d.stateTable}))(d.t).Items {
			all += fmt.Sprint(item["checkpoint"], item["spill"])
		}
		return all
	}
	before := stored()
	testkit.Eventually(d.t, "the checkpoint moves", func() bool { return stored() != before })
}

// killRepeatedly lets most runs store a checkpoint, and kills them some way past it.
func (d *dynamoDeployment) killRepeatedly(kills int, events float64, meanwhile func(kill int), routes ...string) {
	for kill := range kills {
		daemon := d.daemon()
		for _, route := range routes {
			daemon.awaitMore(events, route)
		}
		if meanwhile(kill); kill%3 > 0 {
			d.awaitStoredProgress()
			daemon.awaitMore(events / 4)
		}
		daemon.Stop(syscall.SIGKILL)
	}
}

func (d *dynamoDeployment) auditAgainst(committed []history.Event, sinks ...destination) (repeated int) {
	d.t.Helper()
	d.drain()
	for _, sink := range sinks {
		repeated += d.judge(committed, testkit.Must(sink.read())(d.t))
	}
	return repeated
}
