package postgres_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/testkit"
)

// A test machine may have no locale with another currency, so the database's function scale stands in for one.
func TestOnlyACurrencyWithTwoDecimalsIsPrintedAsInC(t *testing.T) {
	t.Parallel()
	for decimals, want := range map[int]string{0: "POSIX", 2: "C", 3: "POSIX"} {
		database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
		database.Exec(fmt.Sprintf(`ALTER DATABASE %s SET lc_monetary = 'POSIX';
			ALTER FUNCTION pg_catalog.scale RENAME TO original_scale;
			CREATE FUNCTION pg_catalog.scale(numeric) RETURNS int LANGUAGE sql AS 'SELECT %d'`, database.Name, decimals))
		db := pgdb.New(testkit.Must(pgdb.ParseURL(database.URL))(t))
		var got string
		err := db.Do(t.Context(), testkit.Patience, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "SHOW lc_monetary").Scan(&got)
		})
		db.Close()
		if err != nil || got != want {
			t.Errorf("with %d decimals: got %q and %v, want %q", decimals, got, err, want)
		}
	}
}
