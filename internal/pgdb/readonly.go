package pgdb

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/access"
)

// queueAccessMode must directly follow Begin.
func queueAccessMode(ctx context.Context, batch *pgx.Batch) {
	switch {
	case access.IsReadOnly(ctx):
		batch.Queue("SET TRANSACTION READ ONLY")
	case access.OverridesReadOnly(ctx):
		batch.Queue("SET TRANSACTION READ WRITE")
	}
}
