package tablequeue

import (
	"slices"
	"testing"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay/source/postgres/internal/outbox"
)

func FuzzKeys(f *testing.F) {
	f.Add(`a","b\`, "NULL")
	f.Add("0000016e1b2c3d4e-0242ac1100020000", "")
	f.Fuzz(func(t *testing.T, first, second string) {
		rank(first)
		var got []string
		keys := []string{first, second}
		err := pgtype.NewMap().Scan(pgtype.TextArrayOID, pgtype.TextFormatCode, []byte(outbox.Array(keys)), &got)
		if utf8.ValidString(first) && utf8.ValidString(second) && (err != nil || !slices.Equal(got, keys)) {
			t.Errorf("%s reads as %q: %v", outbox.Array(keys), got, err)
		}
	})
}
