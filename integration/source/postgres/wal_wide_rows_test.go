package postgres_test

import (
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// replyRecorder is a proxy that keeps all that the server sends to its clients.
type replyRecorder struct {
	port    int
	mutex   sync.Mutex
	replies strings.Builder
}

func recordReplies(t *testing.T, server *testbed.Postgres) *replyRecorder {
	listener := testkit.Must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = listener.Close() })
	recorder := &replyRecorder{port: listener.Addr().(*net.TCPAddr).Port}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer client.Close()
				upstream, err := new(net.Dialer).DialContext(t.Context(), "tcp", testbed.Loopback(server.Port))
				if err != nil {
					return
				}
				go func() {
					defer upstream.Close()
					_, _ = io.Copy(upstream, client)
				}()
				_, _ = io.Copy(io.MultiWriter(recorder, client), upstream)
			}()
		}
	}()
	return recorder
}

func (r *replyRecorder) Write(data []byte) (int, error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.replies.Write(data)
}

func (r *replyRecorder) count(text string) int {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return strings.Count(r.replies.String(), text)
}

func TestRowThatIsLargeByItsManyColumnsIsNotLoaded(t *testing.T) {
	onWAL(t, `CREATE TABLE wide (id int PRIMARY KEY, name text, a text, b text, c text);
		INSERT INTO wide SELECT 1, 'kept1', x, x, x FROM repeat('x', 3000) x;
		INSERT INTO wide SELECT 2, 'kept2', y, y, y FROM repeat('y', 6000) y`, func(w *wal) {
		recorder := recordReplies(w.t, w.Server)
		config := changesOf("wide")
		config.URL = testbed.PostgresURL(recorder.port, w.Name)
		config.MaxEventSize = 10_000
		w.begin(config, relay.Earliest)
		events := w.expect("snapshot snapshot")

		if events[0].Fault != nil || strings.Count(string(events[0].Payload), strings.Repeat("x", 3000)) != 3 {
			w.t.Errorf("row 1 has %d bytes and the fault %v", len(events[0].Payload), events[0].Err())
		}
		expectRefusal(w.t, events[1].Err(), "at least 180")
		if small, large := recorder.count("kept2"), recorder.count(strings.Repeat("y", 100)); small != 1 || large != 0 {
			w.t.Errorf("the server sent row 2's small value %d times, and %d parts of its large values", small, large)
		}
	})
}
