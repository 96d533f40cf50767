package changes

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

// readAsUTF8 is readOnce. A value with a character that UTF-8 lacks comes as invalid UTF-8, and so becomes the defect of its own row.
func (s *Scanner) readAsUTF8(ctx context.Context, table Table, hidden func(column string) bool, selected Range) (Chunk, bool, error) {
	chunk, rewritten, err := s.readOnce(ctx, table, hidden, selected, false)
	if !pgdb.IsBadEncoding(err) {
		return chunk, rewritten, err
	}
	if s.transcoder == nil {
		err := s.Catalog.DB.Do(ctx, s.Limits.Timeout, func(_ context.Context, conn *pgx.Conn) error {
			s.transcoder = &outbox.Transcoder{DB: s.Catalog.DB, Timeout: s.Limits.Timeout, Encoding: conn.PgConn().ParameterStatus("server_encoding")}
			return nil
		})
		if err != nil {
			return Chunk{}, false, err
		}
	}
	if chunk, rewritten, err = s.readOnce(ctx, table, hidden, selected, true); err != nil {
		return Chunk{}, false, err
	}
	for _, row := range chunk.Rows {
		for i, column := range chunk.Layout.Columns {
			if column.Key {
				continue
			}
			if row[i].Text, err = s.transcoder.ToUTF8(ctx, row[i].Text); err != nil {
				return Chunk{}, false, err
			}
		}
	}
	return chunk, rewritten, nil
}

// rawSQL selects a value's text as a bytea, which Postgres does not convert.
func rawSQL(value string) string {
	return "convert_to(CASE WHEN num_nulls(" + value + ") = 0 THEN concat(" + value + ") END, getdatabaseencoding())"
}

// decodeRaw takes a row in which all columns outside the key were selected with rawSQL.
func decodeRaw(values [][]byte, layout *rowchange.Layout) (_ [][]byte, err error) {
	values = slices.Clone(values)
	for i, column := range layout.Columns {
		if !column.Key && values[i] != nil && err == nil {
			values[i], err = outbox.DecodeBytea([]byte{}, values[i])
		}
	}
	return values, err
}
