package pginbox_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/dedupe/pginbox"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/drivers"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/internal/testkit/released"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// handle claims an id, and commits unless what follows fails.
func handle(ctx context.Context, client drivers.Client, inbox pginbox.Inbox, id string, then func() error) (first bool, err error) {
	if client.Pgx != nil {
		err = pgx.BeginFunc(ctx, client.Pgx, func(tx pgx.Tx) error {
			first, err = inbox.Claim(ctx, tx, id)
			return errors.Join(err, then())
		})
		return first, err
	}
	tx, err := client.SQL.BeginTx(ctx, nil)
	if err != nil {
		return false, err
	}
	first, err = inbox.ClaimSQL(ctx, tx, id)
	if err = errors.Join(err, then()); err != nil {
		return first, errors.Join(err, tx.Rollback())
	}
	return first, tx.Commit()
}

func commit() error { return nil }

func TestReleasedInboxStillKnowsItsClaims(t *testing.T) {
	drivers.Each(t, func(t *testing.T, db *testbed.Database, client drivers.Client) {
		db.Exec(released.Read(t, "v1/postgres.sql") + pginbox.Schema)
		for id, want := range map[string]bool{"claimed": false, "new": true} {
			if first, err := handle(t.Context(), client, pginbox.Inbox{Consumer: "billing"}, id, commit); first != want || err != nil {
				t.Errorf("%s: %t, %v", id, first, err)
			}
		}
	})
}

func TestRivalWaitsAndWinsOnlyIfTheFirstRollsBack(t *testing.T) {
	drivers.Each(t, func(t *testing.T, db *testbed.Database, client drivers.Client) {
		db.Exec(pginbox.Schema + pginbox.Schema)
		inbox := pginbox.Inbox{Consumer: "payments"}
		for id, failure := range map[string]error{"it's committed": nil, `rolled \ back`: errors.New("failed")} {
			var rival sync.WaitGroup
			var rivalFirst bool
			var rivalErr error
			first, err := handle(t.Context(), client, inbox, id, func() error {
				rival.Go(func() { rivalFirst, rivalErr = handle(t.Context(), client, inbox, id, commit) })
				testkit.Eventually(t, "the rival waits", func() bool {
					return db.Number("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'") == 1
				})
				return failure
			})
			if rival.Wait(); !first || !errors.Is(err, failure) || rivalErr != nil || rivalFirst != (failure != nil) {
				t.Errorf("%s: first %t (%v), rival %t (%v)", id, first, err, rivalFirst, rivalErr)
			}
			if testkit.Must(handle(t.Context(), client, inbox, id, commit))(t) || !testkit.Must(handle(t.Context(), client, pginbox.Inbox{Consumer: "mail"}, id, commit))(t) {
				t.Errorf("%s: a repeat was new, or another consumer's claim counted", id)
			}
		}
	})
}

func TestPruneTakesOnlyItsOwnOldClaims(t *testing.T) {
	drivers.Each(t, func(t *testing.T, db *testbed.Database, client drivers.Client) {
		db.Exec(pginbox.Schema + `ALTER TABLE inbox RENAME TO "Seen Events";
			INSERT INTO "Seen Events" SELECT 'payments', n, now() - interval '61 minutes' FROM generate_series(1, 5001) n;
			INSERT INTO "Seen Events" VALUES ('payments', 'young', now() - interval '50 minutes'), ('mail', '1', now() - interval '1 year')`)
		inbox, pruned := pginbox.Inbox{Consumer: "payments", Table: "public.Seen Events"}, int64(0)
		if client.Pgx != nil {
			pruned = testkit.Must(inbox.Prune(t.Context(), client.Pgx, time.Hour))(t)
		} else {
			pruned = testkit.Must(inbox.PruneSQL(t.Context(), client.SQL, time.Hour))(t)
		}
		if left := fmt.Sprint(testbed.Column[string](db, `SELECT consumer || ' ' || id FROM "Seen Events" ORDER BY 1`)); pruned != 5001 || left != "[mail 1 payments young]" {
			t.Errorf("pruned %d and left %.100s", pruned, left)
		}
	})
}

func TestBadInputIsAnError(t *testing.T) {
	db := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	conn, inbox := db.Session().Conn, pginbox.Inbox{Consumer: "payments"}
	claim := func(inbox pginbox.Inbox, id string) error {
		return pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error {
			first, err := inbox.Claim(t.Context(), tx, id)
			if first {
				t.Errorf("%+v claimed %q", inbox, id)
			}
			return err
		})
	}
	_, pruneErr := inbox.Prune(t.Context(), conn, 0)
	for want, err := range map[string]error{
		"the id has 0 bytes":      claim(inbox, ""),
		"the id has 1001 bytes":   claim(inbox, strings.Repeat("x", 1001)),
		"set Consumer":            claim(pginbox.Inbox{}, "a"),
		"is not a table's name":   claim(pginbox.Inbox{Consumer: "a", Table: "a.b.c"}, "a"),
		`"inbox" does not exist`:  claim(inbox, "a"),
		"keep must be above zero": pruneErr,
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestExample(t *testing.T) {
	db := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	db.Exec("CREATE TABLE members AS SELECT 'Ada' AS name, 0::bigint AS miles")
	t.Setenv("DATABASE_URL", db.URL)
	if Example(); db.Number("SELECT miles FROM members") != 500 {
		t.Error("the miles were not credited once")
	}
}
