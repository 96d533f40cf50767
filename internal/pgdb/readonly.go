package pgdb

import (
	"context"

	"github.com/jackc/pgx/v5"
)

type (
	readOnlyKey       struct{}
	acceptReadOnlyKey struct{}
	readWriteKey      struct{}
)

// ReadOnly marks work that must change nothing: the server refuses any write
// in its transactions, and Prepare draws no boot token.
func ReadOnly(ctx context.Context) context.Context {
	return context.WithValue(ctx, readOnlyKey{}, true)
}

// AcceptReadOnly marks work that may connect to a primary with default_transaction_read_only=on,
// if the URL names no writable server. The server still refuses its writes. A running route must
// not be marked, since that setting also fences a former primary after a switchover.
func AcceptReadOnly(ctx context.Context) context.Context {
	return context.WithValue(ctx, acceptReadOnlyKey{}, true)
}

// OverrideReadOnly marks work that frees the server's disk. Its calls of Transact write even with
// default_transaction_read_only=on, which managed services set when the disk is nearly full.
func OverrideReadOnly(ctx context.Context) context.Context {
	return context.WithValue(AcceptReadOnly(ctx), readWriteKey{}, true)
}

func isReadOnly(ctx context.Context) bool { return ctx.Value(readOnlyKey{}) != nil }

// queueAccessMode must directly follow Begin.
func queueAccessMode(ctx context.Context, batch *pgx.Batch) {
	switch {
	case isReadOnly(ctx):
		batch.Queue("SET TRANSACTION READ ONLY")
	case ctx.Value(readWriteKey{}) != nil:
		batch.Queue("SET TRANSACTION READ WRITE")
	}
}
