package pgdb

import (
	"bufio"
	"encoding/binary"
	"io"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

// headerSize is that of a protocol message: one byte for its type, and four for its length. The length counts itself.
const headerSize = 5

// These are types of protocol messages.
const simpleQuery, commandComplete, errorResponse = 'Q', 'C', 'E'

// prefixingStream lies between pgx and the socket. After begin, it puts SET LOCAL statements before each simple query that starts
// a transaction, and removes their replies. They are part of the query's own message, so they cost no round trip, a pooler
// cannot separate them from the query, and no caller can forget them. Statements that follow a COMMIT in that message run without them.
type prefixingStream struct {
	reader io.Reader
	writer io.Writer

	conn       *pgconn.PgConn
	prefix     string
	statements int
	incoming   *bufio.Reader
	// unanswered is how many replies to the prefix are still to come.
	unanswered int
	// rest is how many bytes of the present message Read has yet to return.
	rest int
}

// frontend is a pgconn.BuildFrontendFunc. pgx calls it for each address that it tries, and keeps only the last connection.
func (s *prefixingStream) frontend(reader io.Reader, writer io.Writer) *pgproto3.Frontend {
	s.reader = reader
	s.writer = writer
	return pgproto3.NewFrontend(s, s)
}

const localSettingsKey = "relay.local_settings"

// begin must be called between two queries.
func (s *prefixingStream) begin(conn *pgconn.PgConn, statements []string) {
	s.conn = conn
	s.prefix = strings.Join(statements, "; ") + ";\n"
	s.statements = len(statements)
	s.incoming = bufio.NewReaderSize(s.reader, 32<<10)
	conn.CustomData()[localSettingsKey] = statements
}

// localSettings returns the statements that a transaction needs if it does not start with a simple query.
func localSettings(conn *pgconn.PgConn) []string {
	statements, _ := conn.CustomData()[localSettingsKey].([]string)
	return statements
}

// Write relies on pgx, which sends a simple query in a call of its own.
func (s *prefixingStream) Write(message []byte) (int, error) {
	if s.conn == nil || len(message) < headerSize || message[0] != simpleQuery || s.conn.TxStatus() != 'I' {
		return s.writer.Write(message)
	}
	longer := append(make([]byte, 0, len(message)+len(s.prefix)), simpleQuery)
	longer = binary.BigEndian.AppendUint32(longer, binary.BigEndian.Uint32(message[1:])+uint32(len(s.prefix)))
	longer = append(append(longer, s.prefix...), message[headerSize:]...)
	s.unanswered = s.statements
	if written, err := s.writer.Write(longer); err != nil {
		return min(written, len(message)), err
	}
	return len(message), nil
}

func (s *prefixingStream) Read(buffer []byte) (int, error) {
	if s.conn == nil {
		return s.reader.Read(buffer)
	}
	for s.rest == 0 {
		header, err := s.incoming.Peek(headerSize)
		if err != nil {
			return 0, err
		}
		size := 1 + int(binary.BigEndian.Uint32(header[1:]))
		if header[0] == errorResponse {
			s.unanswered = 0 // The server runs no further statement of the message.
		}
		if header[0] != commandComplete || s.unanswered == 0 {
			s.rest = size
			break
		}
		if _, err := s.incoming.Peek(size); err != nil {
			return 0, err
		}
		_, _ = s.incoming.Discard(size) // Peek has buffered that much.
		s.unanswered--
	}
	read, err := s.incoming.Read(buffer[:min(len(buffer), s.rest)])
	s.rest -= read
	return read, err
}
