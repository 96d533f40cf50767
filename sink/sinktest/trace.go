package sinktest

import (
	"fmt"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

// carriesTheTraceContext puts it behind more headers than some sinks have room for.
func carriesTheTraceContext(t *testing.T, s Subject) {
	const parent, state = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01", "a=1,b=2"
	event := Events("42")[0]
	for n := range 12 {
		event.Headers = append(event.Headers, relay.Header{Name: fmt.Sprint("h", n), Value: "x"})
	}
	event.Headers = append(event.Headers, relay.Header{Name: "tracestate", Value: state}, relay.Header{Name: "traceparent", Value: parent})
	Connect(t, s.Sink).Expect("accepted", event)
	if got := testkit.Must(s.Read())(t); len(got) != 1 || got[0].Headers["traceparent"] != parent || got[0].Headers["tracestate"] != state {
		t.Fatalf("got %q", got)
	}
}
