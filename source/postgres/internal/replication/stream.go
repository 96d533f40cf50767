// Package replication speaks Postgres's streaming replication protocol.
//
// It reads the socket itself, because Postgres writes each message separately
// and waking for each one, as pgconn does, costs ten times the CPU.
package replication

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

const (
	bufferSize   = 1 << 20
	closeTimeout = 500 * time.Millisecond

	frameHeader = 1 + 4
	dataHeader  = 1 + 3*8
)

// ErrSilent means that the connection is dead, or the server very busy.
var ErrSilent = errors.New("no answer from Postgres on the replication connection")

// Options say how a Stream behaves.
type Options struct {
	// StatusEvery must be well within the connection's wal_sender_timeout.
	StatusEvery time.Duration
	// Silence is how long Fill may hear nothing before the connection counts as dead.
	Silence time.Duration
	// Largest is the size of message from which values are omitted; see pgoutput.Shrink.
	Largest int
	// Warn is given the server's warnings, such as that it is waiting for a standby.
	Warn func(string)
}

// Frame is a pgoutput message, or a keepalive if Data is nil.
type Frame struct {
	// Data lasts until the next call of Fill.
	Data []byte
	// Start is where in the WAL the change in Data is.
	Start uint64
	// End, in a keepalive, is the position up to which the server has decoded.
	End uint64
	// Sent is by the server's clock, in its own unit; see pgoutput.Time.
	Sent int64
}

// Stream is a connection that is replicating. Confirm and Abort are for any
// goroutine, and the rest for one at a time.
type Stream struct {
	conn    net.Conn
	options Options

	buffer  []byte
	pending []byte // the part of buffer that is read and not yet returned
	drained bool   // the last Fill took all that was waiting
	narrow  bool   // see narrowWindow
	silent  time.Duration

	confirmed atomic.Uint64
	wantReply atomic.Bool
	sendNow   chan struct{}
	stop      chan struct{}
	reporting sync.WaitGroup
	// panicked is set if the status timer has panicked.
	panicked atomic.Pointer[error]
}

// Start takes the connection over and sends the command. The server's refusal comes from Next.
func Start(ctx context.Context, conn *pgconn.PgConn, command string, options Options) (*Stream, error) {
	if err := conn.SyncConn(ctx); err != nil {
		return nil, errors.Join(err, conn.Close(ctx))
	}
	hijacked, err := conn.Hijack()
	if err != nil {
		return nil, errors.Join(err, conn.Close(ctx))
	}
	s := &Stream{
		conn: hijacked.Conn, options: options, buffer: make([]byte, bufferSize), sendNow: make(chan struct{}, 1), stop: make(chan struct{}),
	}
	s.narrow = narrowWindow(s.conn)
	if err := s.send(&pgproto3.Query{String: command}, options.Silence); err != nil {
		s.Abort()
		return nil, err
	}
	// The server reads nothing more until it is streaming, and ignores copy data if it has refused.
	s.reporting.Go(s.runStatusTimer)
	return s, nil
}

// Next returns a frame that has already arrived. If there is none, call Fill.
func (s *Stream) Next(ctx context.Context) (frame Frame, found bool, err error) {
	for len(s.pending) >= frameHeader {
		kind, size := s.pending[0], int(binary.BigEndian.Uint32(s.pending[1:]))-4
		var body []byte
		switch rest := s.pending[frameHeader:]; {
		case size < 0:
			return Frame{}, false, errors.New("the server sent a message with an impossible length")
		case size <= len(rest) && size <= s.options.Largest:
			body, s.pending = rest[:size], rest[size:]
		case frameHeader+size <= bufferSize && size <= s.options.Largest:
			return Frame{}, false, nil
		default:
			if body, err = s.readLarge(ctx, kind, size); err != nil {
				return Frame{}, false, fmt.Errorf("in a message of %d bytes: %w", size, err)
			}
		}
		if kind == 'd' {
			frame, err = parseFrame(body)
			return frame, err == nil, err
		}
		if err := s.interpret(kind, body); err != nil {
			return Frame{}, false, err
		}
	}
	return Frame{}, false, nil
}

func parseFrame(body []byte) (Frame, error) {
	const keepaliveSize = 1 + 2*8 + 1
	switch {
	case len(body) > dataHeader && body[0] == 'w':
		sent := int64(binary.BigEndian.Uint64(body[dataHeader-8:]))
		return Frame{Data: body[dataHeader:], Start: binary.BigEndian.Uint64(body[1:]), Sent: sent}, nil
	case len(body) == keepaliveSize && body[0] == 'k':
		return Frame{End: binary.BigEndian.Uint64(body[1:])}, nil
	}
	return Frame{}, errors.New("the server sent a replication message of an unknown kind")
}

// interpret returns the error that a message other than data amounts to, if any.
func (s *Stream) interpret(kind byte, body []byte) error {
	switch kind {
	case 'E', 'N':
		var report pgproto3.ErrorResponse
		if err := report.Decode(body); err != nil {
			return fmt.Errorf("the server sent a malformed report: %w", err)
		}
		// Postgres 18 only warns when it skips changes because the publication is missing.
		if kind == 'E' || report.Code == "55000" && report.File == "pgoutput.c" {
			return pgconn.ErrorResponseToPgError(&report)
		}
		s.options.Warn(strings.TrimSpace(report.Message + ". " + report.Detail))
	case 'c', 'C', 'Z':
		return errors.New("the server ended replication, as it does when it shuts down")
	}
	return nil
}

// readLarge waits for the whole of a message that the buffer cannot take as it is.
func (s *Stream) readLarge(ctx context.Context, kind byte, size int) ([]byte, error) {
	arrived := s.pending[frameHeader:min(len(s.pending), frameHeader+size)]
	s.pending = s.pending[frameHeader+len(arrived):]
	source := io.LimitReader(io.MultiReader(bytes.NewReader(arrived), blockingReader{ctx, s}), int64(size))
	if size <= s.options.Largest || kind != 'd' {
		body := make([]byte, min(size, s.options.Largest))
		if _, err := io.ReadFull(source, body); err != nil {
			return nil, err
		}
		_, err := io.Copy(io.Discard, source)
		return body, err
	}
	header := make([]byte, dataHeader)
	if _, err := io.ReadFull(source, header); err != nil {
		return nil, err
	}
	message, err := pgoutput.Shrink(source, s.options.Largest)
	return append(header, message...), err
}

// blockingReader reads the socket until some bytes arrive or the stream fails.
type blockingReader struct {
	ctx    context.Context //nolint:containedctx // It lasts for one call of Next.
	stream *Stream
}

func (r blockingReader) Read(into []byte) (size int, err error) {
	for size == 0 && err == nil {
		size, err = r.stream.read(r.ctx, into, 100*time.Millisecond)
	}
	return size, err
}

// read returns no bytes and no error if the wait runs out.
func (s *Stream) read(ctx context.Context, into []byte, wait time.Duration) (int, error) {
	// In this order, a context that ends meanwhile is seen here or overrides the deadline; see Await.
	if err := errors.Join(s.conn.SetReadDeadline(time.Now().Add(wait)), ctx.Err()); err != nil {
		return 0, s.panicOr(err)
	}
	size, err := s.conn.Read(into)
	switch {
	case size > 0:
		s.silent = 0
		return size, nil
	case !errors.Is(err, os.ErrDeadlineExceeded):
		return 0, s.panicOr(fmt.Errorf("the replication connection broke: %w", err))
	}
	s.silent += wait
	if s.silent > s.options.Silence {
		return 0, fmt.Errorf("%w within %s", ErrSilent, s.options.Silence)
	}
	s.wantReply.Store(true)
	return 0, nil
}

// Abort closes the socket, which fails whatever is using it.
func (s *Stream) Abort() { _ = s.conn.Close() }

// Close reports the confirmed position once more, and gives the server a moment to release the slot.
func (s *Stream) Close() {
	defer s.Abort()
	defer time.AfterFunc(closeTimeout, s.Abort).Stop()
	close(s.stop)
	s.reporting.Wait()
	if s.sendStatus() == nil && s.send(&pgproto3.Terminate{}, closeTimeout) == nil && s.conn.SetReadDeadline(time.Time{}) == nil {
		_, _ = io.Copy(io.Discard, s.conn) // It ends when the server hangs up.
	}
}
