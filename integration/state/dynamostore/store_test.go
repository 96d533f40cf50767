package dynamostore_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"reflect"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"
	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/state/dynamostore"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/sourcetest"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func newTable(t *testing.T) dynamostore.Table {
	table := dynamostore.Table{Name: testbed.Name(t), Owner: "bookings", Endpoint: testbed.SharedMoto(t).Endpoint, AWS: awsx.Options{Region: "us-east-1"}}
	testkit.Check(t, table.Create(t.Context()))
	return table
}

type item = map[string]types.AttributeValue

func text(value string) types.AttributeValue { return &types.AttributeValueMemberS{Value: value} }
func blob(value []byte) types.AttributeValue { return &types.AttributeValueMemberB{Value: value} }

func number(value int64) types.AttributeValue {
	return &types.AttributeValueMemberN{Value: strconv.FormatInt(value, 10)}
}

// overwrite sets attributes of a route's main item, without going through a store.
func overwrite(t *testing.T, table dynamostore.Table, route string, attributes item) {
	t.Helper()
	for name, value := range attributes {
		testkit.Must(testbed.SharedMoto(t).Client.UpdateItem(t.Context(), &dynamodb.UpdateItemInput{
			TableName:                 &table.Name,
			Key:                       item{"route": text(table.Owner + "/" + route), "item": text("head")},
			ConditionExpression:       new("attribute_exists(epoch)"),
			UpdateExpression:          new("SET #name = :value"),
			ExpressionAttributeNames:  map[string]string{"#name": name},
			ExpressionAttributeValues: item{":value": value},
		}))(t)
	}
}

func TestConformance(t *testing.T) { sourcetest.RunStore(t, newTable(t).Store) }

// shards returns a checkpoint that compresses badly: 10,000 shards take more than one item.
func shards(count int) relay.Checkpoint {
	var position strings.Builder
	for range count {
		fmt.Fprintf(&position, `{"id":"shardId-%s","after":"%s%s"},`, rand.Text(), rand.Text(), rand.Text())
	}
	return relay.Checkpoint{Position: relay.Position(position.String()), Settled: []relay.Mark{{Major: 7, Minor: 1}}, Generation: 1}
}

func items(t *testing.T, table dynamostore.Table) int {
	count := 0
	pages := dynamodb.NewScanPaginator(testbed.SharedMoto(t).Client, &dynamodb.ScanInput{TableName: &table.Name})
	for pages.HasMorePages() {
		count += len(testkit.Must(pages.NextPage(t.Context()))(t).Items)
	}
	return count
}

func expect(t *testing.T, table dynamostore.Table, want relay.Checkpoint, wantItems int) {
	t.Helper()
	if got, err := table.Store("route").Load(t.Context()); err != nil || !reflect.DeepEqual(got.Checkpoint, want) {
		t.Fatalf("stored: %.100s, %v; want %.100s", got.Position, err, want.Position)
	}
	if got := items(t, table); got != wantItems {
		t.Fatalf("%d items, want %d", got, wantItems)
	}
}

func acquire(t *testing.T, store relay.Store, holder string) relay.Lease {
	t.Helper()
	lease, _, err := store.Acquire(t.Context(), holder, time.Hour)
	testkit.Check(t, err)
	return lease
}

func renew(t *testing.T, store relay.Store, lease relay.Lease, checkpoint *relay.Checkpoint) error {
	_, err := store.Renew(t.Context(), lease, relay.StoreWrite{Checkpoint: checkpoint})
	return err
}

// intercepted is the table behind a proxy. A request for which divert returns true fails without reaching it.
func intercepted(t *testing.T, table dynamostore.Table, divert func(operation string, deliver func() int) bool) dynamostore.Table {
	proxy := httputil.NewSingleHostReverseProxy(testkit.Must(url.Parse(table.Endpoint))(t))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		forward := func(w http.ResponseWriter) {
			request := r.Clone(t.Context())
			request.Body = io.NopCloser(bytes.NewReader(body))
			proxy.ServeHTTP(w, request)
		}
		_, operation, _ := strings.Cut(r.Header.Get("X-Amz-Target"), ".")
		if divert(operation, func() int { reply := httptest.NewRecorder(); forward(reply); return reply.Code }) {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else {
			forward(w)
		}
	}))
	t.Cleanup(server.Close)
	table.Endpoint = server.URL
	return table
}

func TestThousandsOfShardsSpillAndLeaveNothingBehind(t *testing.T) {
	table := newTable(t)
	store := table.Store("route")
	lease := acquire(t, store, "a")
	for _, step := range []struct{ shards, items int }{{10_000, 3}, {10_000, 3}, {3, 1}, {1000, 2}} {
		checkpoint := shards(step.shards)
		testkit.Check(t, renew(t, store, lease, &checkpoint))
		testkit.Check(t, renew(t, store, lease, nil))
		expect(t, table, checkpoint, step.items)
	}

	// A deposed holder's parts change nothing, and the next term sweeps them up with the replaced ones.
	reset := shards(1000)
	testkit.Check(t, table.Store("route").Reset(t.Context(), reset))
	if err := renew(t, store, lease, new(shards(1000))); !errors.Is(err, relay.ErrLeaseLost) {
		t.Fatal(err)
	}
	expect(t, table, reset, 4)
	lease = acquire(t, store, "a")
	expect(t, table, reset, 2)

	testkit.Check(t, store.Release(t.Context(), lease))
	testkit.Must(store.Drop(t.Context()))(t)
	expect(t, table, relay.Checkpoint{}, 0)
}

func TestWriteOfUnknownOutcomeLeavesAWholeCheckpoint(t *testing.T) {
	table := newTable(t)
	var failing atomic.Bool
	withheld := make(chan func() int, 1)
	store := intercepted(t, table, func(operation string, deliver func() int) bool {
		if operation != "UpdateItem" || !failing.Swap(false) {
			return false
		}
		withheld <- deliver
		return true
	}).Store("route")
	lease, first, second, third := acquire(t, store, "a"), shards(1000), shards(1000), shards(1000)
	failOnce := func(checkpoint relay.Checkpoint) (deliver func() int) {
		failing.Store(true)
		if err := renew(t, store, lease, &checkpoint); err == nil || errors.Is(err, relay.ErrLeaseLost) {
			t.Fatal(err)
		}
		return <-withheld
	}

	// The write lands, and only its reply is lost.
	failOnce(first)()
	testkit.Check(t, renew(t, store, lease, nil))
	expect(t, table, first, 2)

	// The write arrives after a later one, when its parts have been deleted.
	late := failOnce(second)
	expect(t, table, first, 3)
	testkit.Check(t, renew(t, store, lease, &third))
	late()
	expect(t, table, third, 2)
}

func TestLoadFollowsALeaderThatMovesOn(t *testing.T) {
	table := newTable(t)
	leader := table.Store("route")
	lease, next := acquire(t, leader, "a"), shards(1000)
	testkit.Check(t, renew(t, leader, lease, new(shards(1000))))
	var reads atomic.Int64
	expect(t, intercepted(t, table, func(string, func() int) bool {
		return reads.Add(1) == 2 && renew(t, leader, lease, &next) != nil
	}), next, 2)
}

func TestLeaseIgnoresTheHoldersClock(t *testing.T) {
	table := newTable(t)
	holder, standby := table.Store("route"), table.Store("route")
	const ttl = 500 * time.Millisecond
	lease, _, err := holder.Acquire(t.Context(), "a", ttl)
	testkit.Check(t, err)
	try := func() error {
		_, _, err := standby.Acquire(t.Context(), "b", time.Hour)
		return err
	}
	expectHeld := func() {
		t.Helper()
		if _, held := errors.AsType[*relay.LeaseHeldError](try()); !held {
			t.Fatal("the lease was taken from a live holder")
		}
	}
	overwrite(t, table, "route", item{"renewed_ms": number(1)})
	expectHeld()

	// A renewal starts the watch again.
	time.Sleep(ttl)
	testkit.Check(t, renew(t, holder, lease, nil))
	expectHeld()

	overwrite(t, table, "route", item{"renewed_ms": number(1 << 50)})
	time.Sleep(ttl)
	testkit.Check(t, try())
}

func TestTablesShareARouteName(t *testing.T) {
	table := newTable(t)
	acquire(t, table.Store("route"), "a")
	table.Owner = "flights"
	acquire(t, table.Store("route"), "b")
}

func TestUnusableStateSaysTheFix(t *testing.T) {
	expectFix := func(err error, fix string) {
		t.Helper()
		if relay.ResultOf(err).Outcome != relay.Misconfigured || !strings.Contains(err.Error(), fix) {
			t.Errorf("got %v, want %q", err, fix)
		}
	}
	table := newTable(t)
	for route, damage := range map[string]item{
		"has format 2":       {"format": number(2)},
		"it is damaged":      {"checkpoint": blob([]byte("junk"))},
		"part of it is miss": {"spill": text("lost"), "parts": number(1)},
	} {
		s := table.Store(route)
		acquire(t, s, "a")
		overwrite(t, table, route, damage)
		_, _, err := s.Acquire(t.Context(), "a", time.Hour)
		expectFix(err, route)
		_, err = s.Load(t.Context())
		expectFix(err, route)
	}

	table.Name = "missing"
	_, err := table.Store("route").Load(t.Context())
	expectFix(err, "relay init")
	table.Name = testbed.SharedMoto(t).NewTable(t, "id")
	expectFix(table.Create(t.Context()), "state_table")
}
