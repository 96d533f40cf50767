package postgres_test

import (
	"crypto/md5"
	"fmt"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testbed"
	"github.com/relay/relay/source/postgres"
)

// Each test's database has another name, so the text that is hashed is pinned, and not the id itself.
func TestReleasedIDsOfPolledRowsNameTheDatabaseAndTheTable(t *testing.T) {
	t.Parallel()
	const table = `
		CREATE TABLE outbox (seq bigserial PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload text,
			txid xid8 NOT NULL DEFAULT pg_current_xact_id());
		INSERT INTO outbox VALUES (nextval('outbox_seq_seq'), 'flight', '1', 'a', NULL, '3')`
	for progress, identity := range map[string]string{"cursor": "/public.outbox/3/1", "delete": "/public.outbox/1"} {
		o, _, err := existingTable(t, table, postgres.PollConfig{Progress: progress})
		testbed.Check(t, err)
		sum := md5.Sum([]byte(o.Name + identity))
		want := fmt.Sprintf("%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:])
		if got := o.open(o.locate(relay.Earliest)).expect("a")[0].ID; got != want {
			t.Errorf("progress %s: got %s, want %s", progress, got, want)
		}
	}
}
