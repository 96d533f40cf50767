package reader

import (
	"context"
	"encoding/binary"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/internal/outboxrow"
	"github.com/relay/relay/source/postgres/internal/replication"
	"github.com/relay/relay/source/postgres/internal/wal/capture"
	"github.com/relay/relay/source/postgres/internal/wal/config"
	"github.com/relay/relay/source/postgres/internal/wal/server"
	"github.com/relay/relay/source/postgres/internal/wal/stream"
)

// frames is a stream.Link on which everything has already arrived.
type frames struct {
	stream.Link
	rest []replication.Frame
}

func (f *frames) Next(context.Context) (replication.Frame, bool, error) {
	if len(f.rest) == 0 {
		return replication.Frame{}, false, nil
	}
	next := f.rest[0]
	f.rest = f.rest[1:]
	return next, true, nil
}

func TestKeepaliveInsideATransactionIsIgnored(t *testing.T) {
	begin := append(binary.BigEndian.AppendUint64([]byte("B"), 100), make([]byte, 12)...)
	message := []byte("M\x01" + "01234567" + "p\x00\x00\x00\x00\x02{}")
	cfg := &config.Config{Prefix: "p", Limits: outboxrow.Limits{EventSize: 100}}
	r := &Reader{
		config:  cfg,
		options: relay.ReadOptions{BatchBytes: 1 << 20},
		decoder: &capture.Messages{Conn: &server.Conn{Config: cfg}, Encoding: "UTF8"},
		stream:  stream.New(&frames{rest: []replication.Frame{{Data: begin}, {Data: message}, {End: 200}, {Data: message}}}, stream.Options{}),
	}
	events := testkit.Must(r.follow(t.Context()))(t)
	if len(events) != 2 || r.at.LSN != 100 || r.at.Skip != 2 {
		t.Errorf("%d events, and the position is %+v", len(events), r.at.Progress)
	}
}
