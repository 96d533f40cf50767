package replication

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"time"
)

const (
	// While Postgres is catching up, a pause between reads lets each bring more.
	shortestPause, longestPause = time.Millisecond, 20 * time.Millisecond
	narrowBuffer                = 128 << 10
)

// narrowWindow shrinks the receive buffer of a loopback connection, and reports whether it did.
//
// There each of the server's writes also runs the receiving half of TCP, which is much of
// what a backlog costs it. Once the window is full a write only joins a queue, and the queue
// later moves in large segments. On a real network a narrow window would cap the rate.
func narrowWindow(conn net.Conn) bool {
	if secured, is := conn.(*tls.Conn); is {
		conn = secured.NetConn()
	}
	socket, isTCP := conn.(*net.TCPConn)
	peer, _ := conn.RemoteAddr().(*net.TCPAddr)
	return isTCP && peer != nil && peer.IP.IsLoopback() && socket.SetReadBuffer(narrowBuffer) == nil
}

// Await is Fill for a long wait, which the context cuts short.
func (s *Stream) Await(ctx context.Context, wait time.Duration) error {
	defer context.AfterFunc(ctx, func() { _ = s.conn.SetReadDeadline(time.Now()) })()
	return cmp.Or(s.Fill(ctx, wait, 0), ctx.Err())
}

// Fill waits for more to arrive, but no longer than the wait. Told how far behind
// the server is, it adds up to a tenth of that to the wait, which saves many reads.
func (s *Stream) Fill(ctx context.Context, wait, behind time.Duration) error {
	if behind > 0 && s.drained {
		pause := shortestPause
		if s.narrow {
			pause = min(max(pause, behind/10), longestPause)
		}
		time.Sleep(pause)
	}
	kept := copy(s.buffer, s.pending)
	size, err := s.read(ctx, s.buffer[kept:], wait)
	// A narrow window hands over one part at a time, and TLS one record, however many are waiting.
	minUsefulRead := narrowBuffer / 16
	if _, secured := s.conn.(*tls.Conn); secured {
		minUsefulRead = 1
	}
	for more := size; behind > 0 && more >= minUsefulRead && err == nil && kept+size < bufferSize/2; size += more {
		more, err = s.read(ctx, s.buffer[kept+size:], 50*time.Microsecond)
	}
	s.pending = s.buffer[:kept+size]
	s.drained = size > 0 && kept+size < bufferSize/2
	return err
}
