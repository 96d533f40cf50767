package slot

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay/internal/pgdb"
)

func TestReleasedSlotNames(t *testing.T) {
	for _, c := range []struct{ database, route, want string }{
		{"shop", "app/events", "relay_app_events_7b5ff92f89"},
		{"", "app/events", "relay_app_events_fa92bc4c7c"},
		{"shop", "App/My-Events@v1.2", "relay_app_my_events_v1_2_8ed9004037"},
		{"shop", strings.Repeat("a", 50) + "/b", "relay_" + strings.Repeat("a", 44) + "_0796bd7dad"},
	} {
		registry := Registry{Connection: &pgdb.Config{ConnConfig: &pgx.ConnConfig{Config: pgconn.Config{Database: c.database, User: "owner"}}}}
		if got := registry.Name(c.route); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}
