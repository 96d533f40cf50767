package pgdb

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// pieceSize is what must reach the server within one timeout.
const pieceSize = 256 << 10

// Uploaded is a FROM item with one row, whose column "data" has the bytes that Upload sent.
const Uploaded = `(
	SELECT string_agg(decode(current_setting('relay.piece_' || piece), 'base64'), ''::bytea) AS data
	FROM (SELECT generate_series(1, current_setting('relay.pieces')::int) ORDER BY 1) pieces (piece)
) uploaded`

// Upload is Transact for statements that need data of any size, which they read from Uploaded.
//
// The data goes first, in pieces, into settings of the transaction. Until the statements
// arrive, the transaction holds no lock and no snapshot. The timeout applies to each piece.
func (db *DB) Upload(ctx context.Context, timeout time.Duration, data [][]byte, queue func(*pgx.Batch)) error {
	return db.doInSteps(ctx, timeout, func(ctx context.Context, conn *pgx.Conn, deadline *time.Timer) error {
		pieces, err := sendPieces(ctx, conn.PgConn(), timeout, data, deadline)
		if err != nil {
			return err
		}
		// The server has to compress and store the data, which takes less than this on any disk.
		storing := timeout + time.Duration(pieces)*time.Second/4
		deadline.Reset(storing)
		limits, err := db.Limits(ctx, storing)
		if err != nil {
			return err
		}
		batch := &pgx.Batch{}
		batch.Queue("SELECT "+limits.Calls+", "+FlushCommit+", set_config('relay.pieces', $1, true)", strconv.Itoa(pieces))
		queue(batch)
		batch.Queue("COMMIT")
		return conn.SendBatch(ctx, batch).Close()
	})
}

// sendPieces begins a transaction and leaves it open.
//
// The server counts idle_in_transaction_session_timeout until it has read one whole message. So each round
// trip begins with the message that has the piece, and ends by preparing the statement for the next piece.
func sendPieces(ctx context.Context, conn *pgconn.PgConn, timeout time.Duration, data [][]byte, deadline *time.Timer) (pieces int, err error) {
	const keep = "SELECT set_config($1, encode($2, 'base64'), true) IS NULL"
	limitIdling := fmt.Sprintf("SET LOCAL idle_in_transaction_session_timeout = %d", timeout.Milliseconds())
	roundTrip := func(first func(*pgconn.Pipeline)) error {
		pipeline := conn.StartPipeline(ctx)
		first(pipeline)
		// Any further statement also makes the server release the snapshot of the one before it.
		pipeline.SendQueryParams(limitIdling, nil, nil, nil, nil)
		pipeline.SendPrepare("", keep, nil)
		_ = pipeline.Sync() // Close returns the same error.
		defer deadline.Reset(timeout)
		return pipeline.Close()
	}
	err = roundTrip(func(pipeline *pgconn.Pipeline) {
		pipeline.SendQueryParams(Begin, nil, nil, nil, nil)
		for _, statement := range localSettings(conn) {
			pipeline.SendQueryParams(statement, nil, nil, nil, nil)
		}
	})
	// Reading consumes the list, and leaves the data alone.
	rest := net.Buffers(slices.Clone(data))
	var piece bytes.Buffer
	for err == nil {
		piece.Reset()
		if size, _ := io.CopyN(&piece, &rest, pieceSize); size == 0 { // The only error is the end of the data.
			break
		}
		pieces++
		err = roundTrip(func(pipeline *pgconn.Pipeline) {
			name := fmt.Appendf(nil, "relay.piece_%d", pieces)
			pipeline.SendQueryPrepared("", [][]byte{name, piece.Bytes()}, []int16{pgx.TextFormatCode, pgx.BinaryFormatCode}, nil)
		})
	}
	return pieces, err
}
