// Package access marks a context with what its work may do to a database. The operator's commands
// set the mark and the Postgres client reads it, so the commands need not import that client.
package access

import "context"

type (
	readOnlyKey         struct{}
	acceptReadOnlyKey   struct{}
	overrideReadOnlyKey struct{}
)

// ReadOnly marks work that must change nothing. The server refuses any write in its transactions.
func ReadOnly(ctx context.Context) context.Context {
	return context.WithValue(ctx, readOnlyKey{}, true)
}

// AcceptReadOnly marks work that may connect to a primary with default_transaction_read_only=on,
// if the URL names no writable server. The server still refuses its writes. A running route must
// not be marked, since that setting also fences a former primary after a switchover.
func AcceptReadOnly(ctx context.Context) context.Context {
	return context.WithValue(ctx, acceptReadOnlyKey{}, true)
}

// OverrideReadOnly marks work that frees the server's disk. Its transactions write even with
// default_transaction_read_only=on, which managed services set when the disk is nearly full.
func OverrideReadOnly(ctx context.Context) context.Context {
	return context.WithValue(AcceptReadOnly(ctx), overrideReadOnlyKey{}, true)
}

// IsReadOnly reports whether ReadOnly has marked the context.
func IsReadOnly(ctx context.Context) bool { return ctx.Value(readOnlyKey{}) != nil }

// AcceptsReadOnly reports whether AcceptReadOnly or OverrideReadOnly has marked the context.
func AcceptsReadOnly(ctx context.Context) bool { return ctx.Value(acceptReadOnlyKey{}) != nil }

// OverridesReadOnly reports whether OverrideReadOnly has marked the context.
func OverridesReadOnly(ctx context.Context) bool { return ctx.Value(overrideReadOnlyKey{}) != nil }
