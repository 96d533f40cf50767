package postgres_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

func TestSequenceOfAPendingTableNeverFalls(t *testing.T) {
	t.Parallel()
	climb := insert("d", "e", "f", "g")
	const setBack = "DELETE FROM outbox; SELECT setval('outbox_id_seq', 1);"
	for name, c := range map[string]struct {
		progress, sql string
		timed         bool
	}{
		"restart":                     {progress: "delete", sql: "ALTER SEQUENCE outbox_id_seq RESTART"},
		"setval and climb":            {progress: "delete", sql: setBack + climb},
		"restart and climb with mark": {progress: "mark", sql: "TRUNCATE outbox RESTART IDENTITY;" + climb},
		"setval and climb with mark":  {progress: "mark", sql: setBack + climb, timed: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			table := plainOutbox
			if c.timed {
				table += "ALTER TABLE outbox ADD created_at timestamptz NOT NULL DEFAULT now();"
			}
			o, _, err := existingTable(t, table+insert("a", "b", "c"), postgres.PollConfig{Progress: c.progress})
			testkit.Check(t, err)
			r := o.openRoute()
			r.Remove(marksOf(r.expect("a b c")...))
			testkit.Eventually(t, "the rows are removed", func() bool { return len(r.Lingering(r.at)) == 0 })
			o.Exec(c.sql)
			expectFall := func(which string, r *reader, err error) {
				var events []*relay.Event
				if err == nil {
					events, err = r.tryCatchUp()
				}
				// A new storage for the table makes a running route start again, which the next case covers.
				if text := fmt.Sprint(err); len(events) > 0 || !strings.Contains(text, "rewritten") && (!errors.Is(err, relay.ErrGap) || !strings.Contains(text, "it was restarted")) {
					t.Errorf("the %s route read [%s], and got %v", which, names(events), err)
				}
			}
			expectFall("running", r.reader, nil)
			r.Close()
			reopened, err := o.tryOpenRoute("route", r.at)
			expectFall("stopped", reopened.reader, err)
			if c.progress == "mark" {
				o.expectGap(r.at, "it was restarted")
			}
		})
	}
}

func TestLateRowsAndRowsThatArePendingAgainAreNoFall(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, progress string) {
		o.Exec("ALTER TABLE outbox ADD created_at timestamptz NOT NULL DEFAULT now()")
		r, slow := o.openRoute(), o.Session()
		slow.Exec("BEGIN;" + insert("slow"))
		o.Exec(insert("quick"))
		r.Remove(marksOf(r.expect("quick")...))
		slow.Exec("COMMIT")
		r.Remove(marksOf(r.expect("slow")...))
		testkit.Eventually(t, "the rows are removed", func() bool { return len(r.Lingering(r.at)) == 0 })
		if o.Exec("UPDATE outbox SET processed_at = NULL"); progress == "mark" {
			r.expect("slow quick")
		}
	})
}
