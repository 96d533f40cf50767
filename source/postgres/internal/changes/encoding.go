package changes

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/source/internal/rowchange"
	"github.com/relay/relay/source/postgres/internal/pgquery"
)

// readAsUTF8 reads a chunk. If Postgres cannot convert some value to UTF-8, it reads the chunk again and converts each value itself.
// The bad value then comes as invalid UTF-8, so that only its own row becomes a stub.
func (s *Scanner) readAsUTF8(ctx context.Context, q query) (Chunk, error) {
	chunk, err := s.readOnce(ctx, q)
	if !pgdb.IsBadEncoding(err) {
		return chunk, err
	}
	if s.transcoder == nil {
		err := s.Catalog.DB.Do(ctx, s.Limits.Timeout, func(_ context.Context, conn *pgx.Conn) error {
			encoding := conn.PgConn().ParameterStatus("server_encoding")
			s.transcoder = &pgquery.Transcoder{DB: s.Catalog.DB, Timeout: s.Limits.Timeout, Encoding: encoding}
			return nil
		})
		if err != nil {
			return Chunk{}, err
		}
	}
	q.raw = true
	if chunk, err = s.readOnce(ctx, q); err != nil {
		return Chunk{}, err
	}
	for _, row := range chunk.Rows {
		for i, column := range chunk.Layout.Columns {
			if column.Key {
				continue
			}
			if row[i].Text, err = s.transcoder.ToUTF8(ctx, row[i].Text); err != nil {
				return Chunk{}, err
			}
		}
	}
	return chunk, nil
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
			values[i], err = pgquery.DecodeBytea([]byte{}, values[i])
		}
	}
	return values, err
}
