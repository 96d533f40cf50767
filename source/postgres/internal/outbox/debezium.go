package outbox

import (
	"context"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/pgdb"
)

// OutboxColumns describes the columns whose types show in what Debezium's JSON converters write.
func (r *Retention) OutboxColumns(ctx context.Context) (relay.OutboxColumns, error) {
	db := pgdb.New(r.Connection)
	defer db.Close()
	table, err := Describe(ctx, db, r.Table, r.Timeout)
	if err != nil {
		return relay.OutboxColumns{}, err
	}
	columns := format.UsualColumns
	if key := table.Column(AggregateID); table.Has(AggregateID) {
		columns.Key = relay.OutboxColumn{Type: key.Type, Nullable: !key.NotNull}
	}
	if payload := table.Column(Payload); table.Has(Payload) {
		columns.Payload = relay.OutboxColumn{Type: payload.Type, Nullable: !payload.NotNull}
	}
	return columns, nil
}
