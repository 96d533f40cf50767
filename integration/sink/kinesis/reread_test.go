package kinesis_test

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/format"

	service "github.com/aws/aws-sdk-go-v2/service/kinesis"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/kinesis"
)

func TestRereadFollowsAnAggregateThroughASplit(t *testing.T) {
	for _, formatName := range []string{"envelope", "cloudevents"} {
		t.Run(formatName, func(t *testing.T) {
			t.Parallel()
			emulator := testbed.SharedKinesalite(t)
			name := emulator.NewStream(t, 1)
			driver := sinkdriver.Connect(t, testkit.Must(kinesis.New(kinesis.Config{Stream: name, Endpoint: emulator.Endpoint, Keys: format.Keys{Format: formatName}}))(t))
			events := sinkdriver.Events("a", "a", "a")
			events[2].Replay = "r1"
			driver.Expect("accepted", events[0])
			testkit.Check(t, emulator.Put(t.Context(), name, "a", "not relay's"))
			testkit.Must(emulator.Client.SplitShard(t.Context(), &service.SplitShardInput{StreamName: &name, ShardToSplit: new("shardId-000000000000"), NewStartingHashKey: new("1000")}))(t)
			emulator.AwaitActive(t, name)
			driver.Expect("accepted", events[1])
			driver.Expect("accepted", events[2])

			receipts, coverage, err := driver.Reread(events[0])
			if got := sinkdriver.ReceiptIDs(receipts); err != nil || got != "e1 ? e2 e3*" || len(coverage.Since) > 0 {
				t.Fatalf("%s, %+v, %v", got, coverage, err)
			}
			if !receipts[0].Written.Equal(events[0].Time) || receipts[0].Log == receipts[2].Log || receipts[2].Log != receipts[3].Log || receipts[2].Offset >= receipts[3].Offset {
				t.Errorf("%+v", receipts)
			}
			enough := errors.New("enough")
			if _, err := driver.Writer.Features().Reread(t.Context(), name, func(relay.Receipt) error { return enough }); !errors.Is(err, enough) {
				t.Error(err)
			}
		})
	}
}

// exchange is a request that has the text, and its reply. One that names an exception is an error.
type exchange struct{ operation, has, reply string }

// scripted serves what the emulator cannot show, by a clock that reads now.
func scripted(t *testing.T, now time.Time, script ...exchange) *sinkdriver.Driver {
	next := make(chan exchange, len(script))
	for _, step := range script {
		next <- step
	}
	close(next)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		step, operation := <-next, strings.TrimPrefix(r.Header.Get("X-Amz-Target"), "Kinesis_20131202.")
		if operation != step.operation || !strings.Contains(string(body), step.has) {
			t.Errorf("got %s %s, want %+v", operation, body, step)
			step.reply = "AccessDeniedException"
		}
		if w.Header().Set("Date", now.UTC().Format(http.TimeFormat)); strings.HasSuffix(step.reply, "Exception") {
			w.WriteHeader(http.StatusBadRequest)
			step.reply = fmt.Sprintf(`{"__type":%q}`, step.reply)
		}
		_, _ = io.WriteString(w, step.reply)
	}))
	t.Cleanup(server.Close)
	return sinkdriver.Connect(t, testkit.Must(kinesis.New(kinesis.Config{Stream: "events", Endpoint: server.URL}))(t))
}

var described = exchange{"DescribeStreamSummary", "", `{"StreamDescriptionSummary":{"RetentionPeriodHours":24,"StreamCreationTimestamp":1}}`}

func TestRereadOutlastsPagingThrottlingAndExpiry(t *testing.T) {
	t.Parallel()
	now := time.Now().Add(-time.Hour)
	record := func(id string, arrived time.Time) string {
		data := base64.StdEncoding.EncodeToString(fmt.Appendf(nil, `{"specversion":"1.0","id":%q}`, id))
		return fmt.Sprintf(`{"SequenceNumber":"n-%s","Data":%q,"ApproximateArrivalTimestamp":%d}`, id, data, arrived.Unix())
	}
	driver := scripted(t, now, described, described,
		exchange{"ListShards", "events", `{"NextToken":"more","Shards":[{"ShardId":"merged","ParentShardId":"expired","AdjacentParentShardId":"parent"}]}`},
		exchange{"ListShards", `{"NextToken":"more"}`, `{"Shards":[{"ShardId":"parent"}]}`},
		exchange{"GetShardIterator", `"parent"`, `{"ShardIterator":"i1"}`},
		exchange{"GetRecords", "i1", `{"Records":[],"MillisBehindLatest":5000,"NextShardIterator":"i2"}`},
		exchange{"GetRecords", "i2", "ProvisionedThroughputExceededException"},
		exchange{"GetRecords", "i2", `{"Records":[` + record("e1", now) + `],"MillisBehindLatest":0,"NextShardIterator":"i3"}`},
		exchange{"GetRecords", "i3", "ExpiredIteratorException"},
		exchange{"GetShardIterator", "n-e1", `{"ShardIterator":"i4"}`},
		exchange{"GetRecords", "i4", `{"Records":[` + record("e2", now) + `]}`},
		exchange{"GetShardIterator", `"merged"`, `{"ShardIterator":"i5"}`},
		// A busy shard never has an empty page.
		exchange{"GetRecords", "i5", `{"Records":[` + record("e3", now) + "," + record("late", now.Add(time.Minute)) + `],"NextShardIterator":"i6"}`},
	)
	receipts, coverage, err := driver.Reread(sinkdriver.Events("a")[0])
	if got := sinkdriver.ReceiptIDs(receipts); err != nil || got != "e1 e2 e3" {
		t.Fatal(got, err)
	}
	if kept := now.Sub(coverage.Since[relay.Lane{Destination: "events"}]); kept > 24*time.Hour || kept < 23*time.Hour+50*time.Minute {
		t.Errorf("the stream is said to keep %s", kept)
	}
}

func TestRereadNamesTheRightsThatItNeeds(t *testing.T) {
	_, _, err := scripted(t, time.Now(), described, described, exchange{"ListShards", "", "AccessDeniedException"}).Reread(sinkdriver.Events("a")[0])
	sinkdriver.ExpectError(t, err, relay.Misconfigured, "ListShards, GetShardIterator and GetRecords")
}

func TestRereadReplacesAnExpiredIteratorOnlyOnce(t *testing.T) {
	iterator, expired := exchange{"GetShardIterator", "", `{"ShardIterator":"i"}`}, exchange{"GetRecords", "", "ExpiredIteratorException"}
	shards := exchange{"ListShards", "", `{"Shards":[{"ShardId":"only"}]}`}
	_, _, err := scripted(t, time.Now(), described, described, shards, iterator, expired, iterator, expired).Reread(sinkdriver.Events("a")[0])
	sinkdriver.ExpectError(t, err, relay.Misconfigured, "reading only: ")
}
