package publisher

import (
	"context"
	"net"
	"sync/atomic"
)

// dialer keeps the socket, because the client takes no context and holds its lock while a write is stuck.
type dialer struct {
	net.Dialer
	ctx    context.Context
	socket atomic.Pointer[socket]
}

func (d *dialer) Dial(network, address string) (net.Conn, error) {
	conn, err := d.DialContext(d.ctx, network, address)
	if err != nil {
		return nil, err
	}
	opened := &socket{conn}
	d.socket.Store(opened)
	if d.ctx.Err() != nil {
		d.closeSocket()
	}
	return opened, nil
}

func (d *dialer) closeSocket() {
	if opened := d.socket.Load(); opened != nil {
		_ = opened.Close()
	}
}

// socket closes when a write fails. The client would drop those bytes and carry on.
type socket struct{ net.Conn }

func (s *socket) Write(data []byte) (int, error) {
	written, err := s.Conn.Write(data)
	if err != nil {
		_ = s.Close()
	}
	return written, err
}
