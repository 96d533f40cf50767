package testbed

import (
	"iter"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Proxy passes TCP connections on to a local port, and fails them on cue.
type Proxy struct {
	Port int
	// Accepted counts connection attempts.
	Accepted atomic.Int64

	listener net.Listener
	delay    atomic.Int64
	mutex    sync.Mutex
	fault    Fault
	open     []net.Conn // the clients, oldest first
	silenced net.Conn
}

// Fault is what a proxy does to traffic.
type Fault int

// Going from any fault back to Healthy closes the connections that lost data.
const (
	Healthy Fault = iota
	// Refusing closes every connection at once.
	Refusing
	// Silent discards traffic both ways and closes nothing.
	Silent
	// LosingReplies passes requests on and discards what comes back.
	LosingReplies
	// LosingRequests discards what clients send, and passes on what the server does.
	LosingRequests
)

// StartProxy returns a healthy proxy.
func StartProxy(target int) (*Proxy, error) {
	p := &Proxy{Port: FreePort()}
	var err error
	if p.listener, err = net.Listen("tcp", Loopback(p.Port)); err != nil {
		return nil, err
	}
	go func() {
		for {
			client, err := p.listener.Accept()
			if err != nil {
				return
			}
			p.Accepted.Add(1)
			go p.serve(client, target)
		}
	}()
	return p, nil
}

func (p *Proxy) serve(client net.Conn, target int) {
	defer client.Close()
	server, err := net.Dial("tcp", Loopback(target))
	if err != nil {
		return
	}
	defer server.Close()
	p.mutex.Lock()
	refused := p.fault == Refusing
	if !refused {
		p.open = append(p.open, client)
	}
	p.mutex.Unlock()
	if refused {
		return
	}
	go func() {
		p.forward(client, server, LosingReplies)
		if p.current(client) != Silent {
			_ = client.Close()
		}
	}()
	p.forward(server, client, LosingRequests)
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.open = slices.DeleteFunc(p.open, func(other net.Conn) bool { return other == client })
}

func (p *Proxy) forward(to, from net.Conn, discardOn Fault) {
	lost := false // TCP never delivers what follows a hole
	for data := range p.delayed(from) {
		fault := p.current(to, from)
		if lost = lost || fault == Silent || fault == discardOn; !lost {
			if _, err := to.Write(data); err != nil {
				return
			}
		}
	}
}

// delayed yields what a connection sends, each part once it is due. It reads on meanwhile, as a long wire would.
func (p *Proxy) delayed(from net.Conn) iter.Seq[[]byte] {
	type part struct {
		data []byte
		due  time.Time
	}
	return func(yield func([]byte) bool) {
		wire, done := make(chan part, 64), make(chan struct{})
		defer close(done)
		go func() {
			defer close(wire)
			for buffer := make([]byte, 64<<10); ; {
				size, err := from.Read(buffer)
				if err != nil {
					return
				}
				select {
				case wire <- part{slices.Clone(buffer[:size]), time.Now().Add(time.Duration(p.delay.Load()))}:
				case <-done:
					return
				}
			}
		}()
		for next := range wire {
			if time.Sleep(time.Until(next.due)); !yield(next.data) {
				return
			}
		}
	}
}

func (p *Proxy) current(ends ...net.Conn) Fault {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if slices.Contains(ends, p.silenced) {
		return Silent
	}
	return p.fault
}

// SilenceNewest makes the latest connection that is still open Silent, and no other.
func (p *Proxy) SilenceNewest() {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.silenced = p.open[len(p.open)-1]
}

// Set changes what the proxy does from now on.
func (p *Proxy) Set(fault Fault) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if fault == Refusing || fault == Healthy && p.fault != Healthy {
		for _, client := range p.open {
			_ = client.Close()
		}
	}
	p.fault = fault
}

// SetDelay holds traffic back by so long each way. It arrives even if its sender has given up by then.
func (p *Proxy) SetDelay(delay time.Duration) { p.delay.Store(int64(delay)) }

// Close stops listening and closes every connection.
func (p *Proxy) Close() {
	_ = p.listener.Close()
	p.Set(Refusing)
}

// Hang loses replies until the function that it returns is called.
func (p *Proxy) Hang() (heal func()) {
	p.Set(LosingReplies)
	return func() { p.Set(Healthy) }
}
