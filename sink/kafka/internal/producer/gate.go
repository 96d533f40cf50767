package producer

import (
	"encoding/binary"
	"errors"
	"net"
	"sync"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// gate makes a call's records fail together.
//
// When a batch fails, the client fails what is queued behind it, but sends
// records that are produced afterwards. Were the broker to refuse the start of a
// call while its end was still being queued, later events would overtake
// earlier ones. So nothing is written to any broker while a call is being
// queued, and nothing ever again if part of a call failed in that time.
type gate struct {
	mutex sync.RWMutex
	// shut sets dead, since several calls may hold the mutex for reading at once.
	shut sync.Once
	// dead stops all writes for good.
	dead bool
	// leading is relay.WriteOptions.Leading, or nil.
	leading func() bool
}

var errLeaseOver = errors.New("the route's lease may have ended, so the records were not sent")

// hold runs queue with writing stopped. If it returns false, writing never resumes.
func (g *gate) hold(queue func() bool) bool {
	g.mutex.RLock()
	defer g.mutex.RUnlock()
	intact := queue()
	if !intact {
		g.shut.Do(func() { g.dead = true })
	}
	return intact
}

type gatedConn struct {
	net.Conn
	gate *gate
}

func (c gatedConn) Write(request []byte) (int, error) {
	c.gate.mutex.Lock()
	dead := c.gate.dead
	c.gate.mutex.Unlock()
	if dead {
		return 0, net.ErrClosed
	}
	// A process that was frozen, or a client that is resending, must not put old records after a successor's.
	// On a compacted topic they would replace the newer ones.
	if c.gate.leading != nil && isProduce(request) && !c.gate.leading() {
		return 0, errLeaseOver
	}
	return c.Conn.Write(request)
}

// isProduce reads the API key, which follows the size. The client writes each request in one call.
func isProduce(request []byte) bool {
	return len(request) >= 6 && binary.BigEndian.Uint16(request[4:]) == uint16(kmsg.Produce)
}
