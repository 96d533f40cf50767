package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"
)

// receiver is a webhook that times and audits the events of healthy aggregates. It keeps no bodies and checks no signatures.
type receiver struct {
	*httptest.Server
	// failingStatus is its answer to an event of failingType.
	failingStatus int

	mutex                    sync.Mutex
	next                     map[string]int
	healthy, wrong, failures int
	first, last              time.Time
}

func startReceiver(failingStatus int) *receiver {
	r := &receiver{failingStatus: failingStatus, next: map[string]int{}}
	r.Server = httptest.NewServer(http.HandlerFunc(r.serve))
	return r
}

func (r *receiver) serve(w http.ResponseWriter, request *http.Request) {
	body, err := io.ReadAll(request.Body)
	if err != nil {
		w.WriteHeader(http.StatusRequestTimeout)
		return
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if request.Header.Get("relay-aggregate-type") == failingType {
		if r.failingStatus != http.StatusNoContent {
			r.failures++
		}
		w.WriteHeader(r.failingStatus)
		return
	}
	aggregate := request.Header.Get("relay-aggregate-id")
	if !bytes.HasPrefix(body, fmt.Appendf(nil, `{"v": %d,`, r.next[aggregate])) {
		r.wrong++
	}
	r.next[aggregate]++
	if r.last = time.Now(); r.healthy == 0 {
		r.first = r.last
	}
	r.healthy++
	w.WriteHeader(http.StatusNoContent)
}

func (r *receiver) counts() (healthy, failures int) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.healthy, r.failures
}

// audit is the rig's audit, for the healthy events.
func (r *receiver) audit(events int) (time.Duration, error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.healthy != events || r.wrong > 0 {
		return 0, fmt.Errorf("the webhook has %d of %d events, %d of them out of place", r.healthy, events, r.wrong)
	}
	return r.last.Sub(r.first), nil
}
