package stdout_test

import (
	"bytes"
	"io"
	"sync"
	"testing"

	"github.com/relay/relay/format"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/sinktest"
	"github.com/relay/relay/sink/stdout"
)

// pipe blocks writes while it is locked.
type pipe struct {
	sync.Mutex
	written bytes.Buffer
}

func (p *pipe) Write(data []byte) (int, error) {
	p.Lock()
	defer p.Unlock()
	return p.written.Write(data)
}

func TestConformance(t *testing.T) {
	sinkdriver.Conformance(t, func(t *testing.T) sinktest.Subject {
		output := &pipe{}
		return sinktest.Subject{
			Sink: testkit.Must(stdout.New(stdout.Config{Output: output}))(t),
			Read: sinkdriver.Reader(func() ([]testbed.Message, error) {
				output.Lock()
				defer output.Unlock()
				return testbed.EnvelopeMessages(output.written.String())
			}),
			RetriesStoredOnce: true,
			Hang: func() func() {
				output.Lock()
				return output.Unlock
			},
		}
	})
}

func TestFormats(t *testing.T) {
	event := sinkdriver.Events("\x1b[2J\u009b")[0]
	event.Payload, event.Headers = []byte("{\"n\": 1.10,\n \"s\": \"<é>\"}"), []relay.Header{{Name: "tenant", Value: "acme"}}
	for formatName, want := range map[string]string{
		"raw": string(event.Payload) + "\n",
		"envelope": `{"id":"e1","aggregate_type":"flight","aggregate_id":"\u001b[2J\u009b","event_type":"Booked","time":"2026-03-01T10:34:56.78Z",` +
			`"sequence":"000001","headers":{"tenant":"acme"},"payload":{"n":1.10,"s":"<é>"}}` + "\n",
	} {
		var output bytes.Buffer
		sinkdriver.Connect(t, testkit.Must(stdout.New(stdout.Config{Keys: format.Keys{Format: formatName}, Output: &output}))(t)).Expect("accepted", event)
		if output.String() != want {
			t.Errorf("%s:\n got %s\nwant %s", formatName, &output, want)
		}
	}
}

func TestFailedWriteIsNotADelivery(t *testing.T) {
	reader, writer := io.Pipe()
	testkit.Check(t, reader.Close())
	sinkdriver.Connect(t, testkit.Must(stdout.New(stdout.Config{Output: writer}))(t)).Expect("retry", sinkdriver.Events("a", "b")...)
}
