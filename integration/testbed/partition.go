package testbed

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// partitionUnits is how many write units of 1 KiB a DynamoDB partition takes in a second.
const partitionUnits = 1000

// Partition is a proxy to a DynamoDB emulator. It throttles writes as one partition of a state table would, with no
// burst beyond one second's capacity. A put or a delete costs the size of its item, and an update that of its request.
type Partition struct {
	Endpoint string
	// Throttled counts the writes that were refused.
	Throttled atomic.Int64

	server *httptest.Server
	mutex  sync.Mutex
	// units were left at the time refilled, and costs has the cost of each item by its sort key.
	units    float64
	refilled time.Time
	costs    map[string]float64
}

// StartPartition takes the emulator's endpoint.
func StartPartition(endpoint string) (*Partition, error) {
	target, err := url.Parse(endpoint)
	if err != nil {
		return nil, err
	}
	p, emulator := &Partition{costs: map[string]float64{}}, httputil.NewSingleHostReverseProxy(target)
	p.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // The emulator refuses a request that was cut short.
		_, operation, _ := strings.Cut(r.Header.Get("X-Amz-Target"), ".")
		if r.Body = io.NopCloser(bytes.NewReader(body)); p.admits(operation, body) {
			emulator.ServeHTTP(w, r)
			return
		}
		p.Throttled.Add(1)
		w.WriteHeader(http.StatusBadRequest)
		_, _ = io.WriteString(w, `{"__type": "com.amazonaws.dynamodb.v20120810#ProvisionedThroughputExceededException", "message": "The partition is too hot."}`)
	}))
	p.Endpoint = p.server.URL
	return p, nil
}

func (p *Partition) admits(operation string, body []byte) bool {
	if operation != "PutItem" && operation != "UpdateItem" && operation != "DeleteItem" {
		return true
	}
	var request struct {
		Item, Key struct{ Item struct{ S string } }
	}
	_ = json.Unmarshal(body, &request) // The emulator refuses a malformed request.
	key := request.Item.Item.S + request.Key.Item.S
	p.mutex.Lock()
	defer p.mutex.Unlock()
	// The request has binary values in base64.
	cost := float64(len(body)*3/4>>10 + 1)
	if operation == "DeleteItem" {
		cost = max(1, p.costs[key])
	}
	p.units, p.refilled = min(partitionUnits, p.units+partitionUnits*time.Since(p.refilled).Seconds()), time.Now()
	if cost > p.units {
		return false
	}
	if p.units, p.costs[key] = p.units-cost, cost; operation == "DeleteItem" {
		delete(p.costs, key)
	}
	return true
}

// Close stops the proxy.
func (p *Partition) Close() { p.server.Close() }
