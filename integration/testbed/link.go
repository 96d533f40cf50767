package testbed

import (
	"bytes"
	"net"
	"sync"
	"time"
)

// Link passes connections on to a server. It can be slow, and it can stall in the middle of a message.
//
// A stalled link reads nothing, closes nothing and still answers keepalives. The server thus sees what it
// would see of a client that was stopped by a signal at that byte. A Proxy would go on reading.
type Link struct {
	Port int

	listener net.Listener
	mutex    sync.Mutex
	// resumed is closed unless the link is stalled.
	resumed chan struct{}
	trigger *trigger
	// rate is in bytes a second for each direction, and free is when each direction has sent all that it was given.
	rate int
	free [2]time.Time
}

// Direction is one of the two ways through a Link.
type Direction int

// Requests go to the server, and Replies come from it.
const (
	Requests Direction = iota
	Replies
)

// Stall says at which byte a Link stalls. It does so once, on the first connection that carries the Marker.
type Stall struct {
	Direction Direction
	// Marker is a text in the traffic, which must not be encrypted. Without one, the bytes of every connection count.
	Marker string
	// The link stalls just before the next Before that follows the Marker, or else this many Bytes after the Marker.
	Before string
	Bytes  int
}

// MidStateWrite stalls a leader's renewal or checkpoint on Postgres, when all but its COMMIT has reached the server.
var MidStateWrite = Stall{Marker: "UPDATE relay.routes SET writes", Before: "COMMIT"}

type trigger struct {
	Stall
	// from is the connection that carried the Marker.
	from    net.Conn
	stalled chan struct{}
}

// StartLink takes the server's address as net.Dial does, so it may be a Unix socket.
func StartLink(network, address string) (*Link, error) {
	l := &Link{Port: FreePort(), resumed: make(chan struct{})}
	close(l.resumed)
	var err error
	if l.listener, err = net.Listen("tcp", Loopback(l.Port)); err != nil {
		return nil, err
	}
	go func() {
		for client, err := l.listener.Accept(); err == nil; client, err = l.listener.Accept() {
			go l.serve(client, network, address)
		}
	}()
	return l, nil
}

func (l *Link) serve(client net.Conn, network, address string) {
	defer client.Close()
	server, err := net.Dial(network, address)
	if err != nil {
		return
	}
	defer server.Close()
	if socket, isTCP := server.(*net.TCPConn); isTCP {
		_ = socket.SetReadBuffer(256 << 10) // A larger buffer only makes a test need more data.
	}
	ended := make(chan struct{}, 2)
	go l.forward(server, client, Requests, ended)
	go l.forward(client, server, Replies, ended)
	<-ended
}

func (l *Link) forward(to, from net.Conn, direction Direction, ended chan<- struct{}) {
	defer func() { ended <- struct{}{} }()
	for buffer := make([]byte, 32<<10); ; {
		size, err := from.Read(buffer)
		if l.wait(direction, size); err != nil {
			return
		}
		data := buffer[:size]
		if cut, stalled := l.cut(from, direction, data); stalled != nil {
			_, _ = to.Write(data[:cut]) // The next write fails too.
			data = data[cut:]
			close(stalled)
			l.wait(direction, 0)
		}
		if _, err := to.Write(data); err != nil {
			return
		}
	}
}

// wait returns once the link is not stalled, and has had the time to send so many bytes.
func (l *Link) wait(direction Direction, size int) {
	l.mutex.Lock()
	due, resumed := time.Now(), l.resumed
	if l.rate > 0 {
		if l.free[direction].After(due) {
			due = l.free[direction]
		}
		due = due.Add(time.Duration(size) * time.Second / time.Duration(l.rate))
		l.free[direction] = due
	}
	l.mutex.Unlock()
	time.Sleep(time.Until(due))
	<-resumed
}

// cut stalls the link if the trigger's byte is in the data. It then returns the trigger's channel, and how much may still be sent.
func (l *Link) cut(from net.Conn, direction Direction, data []byte) (at int, stalled chan struct{}) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	t := l.trigger
	if t == nil || t.Direction != direction {
		return 0, nil
	}
	if t.from == nil || t.Marker == "" {
		if at = bytes.Index(data, []byte(t.Marker)); at >= 0 {
			t.from, at = from, at+len(t.Marker)
		}
	}
	if t.from != from {
		return 0, nil
	}
	rest, more := data[at:], t.Bytes
	if t.Before != "" {
		more = bytes.Index(rest, []byte(t.Before))
	}
	if more < 0 || more >= len(rest) {
		t.Bytes -= len(rest)
		return 0, nil
	}
	l.trigger, l.resumed = nil, make(chan struct{})
	return at + more, t.stalled
}

// StallAt returns a channel that is closed once every connection of the link has stalled.
func (l *Link) StallAt(stall Stall) <-chan struct{} {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.trigger = &trigger{Stall: stall, stalled: make(chan struct{})}
	return l.trigger.stalled
}

// Resume delivers what was held back, and cancels a stall that has not begun.
func (l *Link) Resume() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.trigger = nil
	select {
	case <-l.resumed:
	default:
		close(l.resumed)
	}
}

// SetRate limits each direction to so many bytes a second, which all connections share. Zero removes the limit.
func (l *Link) SetRate(bytesPerSecond int) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.rate = bytesPerSecond
}

// Close stops listening. A connection ends when either side closes it.
func (l *Link) Close() {
	_ = l.listener.Close()
	l.Resume()
}
