package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakestreams"
	"github.com/relay/relay/internal/testkit"
)

// denying stands for an IAM policy, which the emulator does not have, and returns its endpoint.
func denying(t *testing.T, endpoint string, operations ...string) string {
	behind := httputil.NewSingleHostReverseProxy(testkit.Must(url.Parse(endpoint))(t))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, operation, _ := strings.Cut(r.Header.Get("X-Amz-Target"), "."); slices.Contains(operations, operation) {
			http.Error(w, `{"__type":"com.amazon.coral.service#AccessDeniedException","Message":"not authorized"}`, http.StatusBadRequest)
			return
		}
		behind.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestDoctorOnDynamoDB(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	d.configure(d.source("dynamodb-streams", d.table, d.moto.Endpoint, ""), printed, printed, printed)
	found := d.doctor(1)
	found.has("config  readers warning: 3 sinks read")
	found.has("stream failure: .*has no stream => run `relay init`")
	found.has("state failure: there is no state table .* => run `relay init`")

	d.onMoto(", capture: changes", printed)
	testkit.Check(t, d.put("a"))
	d.drain()
	stored := func() string {
		return fmt.Sprintf("%d", testkit.Must(d.moto.Client.Scan(t.Context(), &dynamodb.ScanInput{TableName: &d.stateTable}))(t).Count)
	}
	before := stored()
	found = d.doctor(0)
	for _, check := range []string{"table", "scan", "stream", "rights", "order", "state", "history", "time_left", "parked"} {
		found.has(" " + check + " ok")
	}
	if stored() != before {
		t.Error("doctor has written to the state table")
	}

	d.configure(d.source("dynamodb-streams", d.table, denying(t, d.moto.Endpoint, "Scan", "GetRecords", "UpdateItem", "Query"), ", capture: changes"), printed)
	found = d.doctor(1)
	found.has("scan failure: .* => allow dynamodb:Scan")
	found.has("rights failure: .* => allow dynamodb:GetRecords")
	found.has("state failure: .* => allow dynamodb:Query, dynamodb:UpdateItem$")

	d.stateTable = d.moto.NewTable(t, "other")
	d.configure(d.source("dynamodb-streams", d.table, d.moto.Endpoint, ", capture: outbox"), printed)
	found = d.doctor(1)
	found.has("order warning: .*no order between items")
	found.has("state failure: .*is not a state table")

	kinesis := testbed.SharedKinesalite(t)
	d.configure(d.source("dynamodb-kinesis", d.table, d.moto.Endpoint, fmt.Sprintf(", stream: %s, stream_endpoint: %q", kinesis.NewStream(t, 1), kinesis.Endpoint)), printed)
	found = d.doctor(1)
	found.has("rights ok")
	found.has("feed (skipped|failure)")
}

func TestDoctorSeesAStreamAgeOut(t *testing.T) {
	t.Parallel()
	d := newDynamoDeployment(t)
	stream := testbed.Own(fakestreams.Start(fakestreams.Options{Shards: 1, Kinesis: true, Others: d.moto.Endpoint}))(t)
	d.configure(d.source("dynamodb-kinesis", fakestreams.Table, stream.Endpoint, ", reorder_window: 100ms"), printed)
	d.expect(0, "init")
	stream.Book("a")
	d.drain()
	stream.Advance(20 * time.Hour)
	found := d.doctor(0)
	found.has("feed ok")
	found.has("order warning: Kinesis can reorder")
	found.has("time_left warning: .* in (3h5|4h0)")
	stream.Advance(5 * time.Hour)
	d.doctor(1).has("history failure: gap: .*keeps records for 24h")
	stream.TurnOff()
	d.doctor(1).has("stream failure: table bookings feeds no Kinesis stream")
}
