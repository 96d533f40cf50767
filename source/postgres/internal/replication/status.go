package replication

import (
	"encoding/binary"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// Confirm lets the server drop the WAL before a position. It does not block.
func (s *Stream) Confirm(lsn uint64) {
	for {
		before := s.confirmed.Load()
		if lsn <= before {
			return
		}
		if s.confirmed.CompareAndSwap(before, lsn) {
			break
		}
	}
	select {
	case s.sendNow <- struct{}{}:
	default:
	}
}

// runStatusTimer drops the connection after a panic, which the next read then returns.
func (s *Stream) runStatusTimer() {
	if err := panics.Catch(func() error { s.reportStatus(); return nil }); err != nil {
		s.panicked.Store(&err)
		s.Abort()
	}
}

// panicOr prefers the status timer's panic to the broken connection that follows from it.
func (s *Stream) panicOr(err error) error {
	if panicked := s.panicked.Load(); panicked != nil {
		return *panicked
	}
	return err
}

// reportStatus has a timer of its own, since the server's requests for a reply
// are stuck behind unread data whenever the route is full.
func (s *Stream) reportStatus() {
	ticker := time.NewTicker(s.options.StatusEvery)
	defer ticker.Stop()
	for {
		select {
		case <-s.stop:
			return
		case <-s.sendNow:
		case <-ticker.C:
		}
		if s.sendStatus() != nil {
			return // Reading fails too, and may find the server's reason.
		}
	}
}

// sendStatus never tells the server of more than is confirmed, in any field.
func (s *Stream) sendStatus() error {
	status := []byte{'r'}
	confirmed := s.confirmed.Load()
	for range 3 {
		status = binary.BigEndian.AppendUint64(status, confirmed)
	}
	status = binary.BigEndian.AppendUint64(status, uint64(time.Since(pgoutput.Time(0)).Microseconds()))
	var reply byte
	if s.wantReply.Swap(false) {
		reply = 1
	}
	return s.send(&pgproto3.CopyData{Data: append(status, reply)}, s.options.Silence)
}

func (s *Stream) send(message pgproto3.FrontendMessage, timeout time.Duration) error {
	encoded, err := message.Encode(nil)
	if err == nil {
		err = s.conn.SetWriteDeadline(time.Now().Add(timeout))
	}
	if err == nil {
		_, err = s.conn.Write(encoded)
	}
	return err
}
