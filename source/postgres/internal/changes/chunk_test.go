package changes

import (
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres/internal/outbox"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestRowThatIsLargeByItsManyColumnsIsNotLoaded(t *testing.T) {
	const limit = 10_000
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	database.Exec(`CREATE TABLE wide (id int PRIMARY KEY, name text, a text, b text, c text);
		INSERT INTO wide SELECT n, 'kept', x, x, x FROM generate_series(1, 2) n, repeat('x', n * 3000) x`)
	db := pgdb.New(testkit.Must(pgdb.ParseURL(database.URL))(t))
	defer db.Close()
	scanner := Scanner{Catalog: &Catalog{DB: db, Timeout: time.Minute}, Limits: outbox.Limits{Rows: 10, EventSize: limit, Timeout: time.Minute}, Bytes: 1 << 20}
	table := testkit.Must(scanner.Catalog.Table(t.Context(), "wide"))(t)
	chunk := testkit.Must(scanner.Read(t.Context(), table, func(string) bool { return false }, Range{}))(t)
	for i, want := range []int{9005, 5} {
		loaded := 0
		for _, value := range chunk.Rows[i] {
			loaded += len(value.Text)
		}
		defect := chunk.Layout.Event(Change{Type: Snapshot, After: chunk.Rows[i]}, limit).Err()
		if loaded != want || (defect != nil) != (i == 1) || defect != nil && !strings.Contains(defect.Error(), "at least 180") {
			t.Errorf("row %d: loaded %d bytes, defect %v", i+1, loaded, defect)
		}
	}
}
