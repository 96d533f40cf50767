package pgstore_test

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// detour is a network that can hold a request back, as TCP does until a partition has healed.
type detour struct {
	// next, once set, is called for the next request, which goes on when it returns.
	next atomic.Pointer[func()]
	// served is done when the server has finished with that request's connection.
	served sync.WaitGroup
}

func (d *detour) listen(t *testing.T, target int) (port int) {
	port = testbed.FreePort()
	listener := testkit.Must(net.Listen("tcp", testbed.Loopback(port)))(t)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go d.serve(client, target)
		}
	}()
	return port
}

func (d *detour) serve(client net.Conn, target int) {
	defer client.Close()
	server, err := net.Dial("tcp", testbed.Loopback(target))
	if err != nil {
		return
	}
	defer server.Close()
	var replies sync.WaitGroup
	replies.Go(func() {
		_, _ = io.Copy(client, server)
		_, _ = io.Copy(io.Discard, server)
		client.Close()
	})
	buffer := make([]byte, 64<<10)
	for size, err := client.Read(buffer); err == nil; size, err = client.Read(buffer) {
		if hold := d.next.Swap(nil); hold != nil {
			defer d.served.Done()
			(*hold)()
		}
		_, _ = server.Write(buffer[:size])
	}
	_ = server.(*net.TCPConn).CloseWrite()
	replies.Wait()
}

func TestWriteThatWasGivenUpOnCannotUndoALaterOne(t *testing.T) {
	database, network := migrated(t), &detour{}
	store := storesAt(t, testbed.PostgresURL(network.listen(t, database.Server.Port), database.Name))("route")
	defer store.Close()
	lease, _, err := store.Acquire(t.Context(), "a", time.Hour)
	testkit.Check(t, err)
	early := relay.StoreWrite{Checkpoint: &relay.Checkpoint{LastParked: 1}, Park: []relay.ParkedEvent{{Ordinal: 1, Summary: []byte("s"), Body: []byte("b")}}}
	later := relay.StoreWrite{Checkpoint: &relay.Checkpoint{LastParked: 1}, Unpark: []uint64{1}}
	early.Checkpoint.Position, later.Checkpoint.Position = `{"n": 1}`, `{"n": 2}`

	impatient, giveUp := context.WithCancel(t.Context())
	partition, heal := context.WithCancel(t.Context())
	defer heal()
	network.served.Add(1)
	network.next.Store(new(func() {
		giveUp()
		<-partition.Done()
	}))
	if _, err := store.Renew(impatient, lease, early); err == nil {
		t.Fatal("the write was not held back")
	}
	testkit.Must(store.Renew(t.Context(), lease, early))(t)
	testkit.Must(store.Renew(t.Context(), lease, later))(t)
	heal()
	network.served.Wait()

	stored, parked := testkit.Must(store.Load(t.Context()))(t), testkit.Must(store.ListParked(t.Context(), 0))(t)
	if stored.Position != later.Checkpoint.Position || len(parked) > 0 {
		t.Errorf("the position is back at %s, and %d delivered events are parked again", stored.Position, len(parked))
	}
}
