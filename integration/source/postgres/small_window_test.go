package postgres_test

import (
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// trickling returns a reader whose last window was small, so that it tries to read the next in one query.
func (o *outbox) trickling() *reader {
	r := o.open(o.locate(relay.Latest))
	o.Exec(insert("first"))
	r.expect("first")
	return r
}

func TestSmallWindowReadKeepsOrderAndFindsLateCommits(t *testing.T) {
	o := newOutbox(t)
	late, early := o.Session(), o.Session()
	late.Exec("BEGIN;" + insert("late"))
	r := o.trickling()
	early.Exec("BEGIN; SELECT pg_current_xact_id()")
	o.Exec(insert("a"))
	early.Exec(insert("b") + "COMMIT")
	late.Exec("COMMIT")
	r.expect("late a b")
	r.expect("")
}

func TestSmallWindowReadLeavesNothingOfALargerWindow(t *testing.T) {
	o := newOutbox(t)
	for _, count := range []int{63, 64, 65, 500} {
		r := o.trickling()
		o.Exec(insertMany(count))
		if got := len(r.catchUp()); got != count {
			t.Errorf("read %d of %d", got, count)
		}
	}
}

func TestSmallWindowReadIsBoundedInBytes(t *testing.T) {
	o := newOutbox(t)
	o.batchBytes = 100_000
	r := o.trickling()
	o.Exec(insert("a", "b", "c") + "UPDATE outbox SET payload = to_jsonb(repeat('x', 60000))")
	if got := names(r.next()); got != "a" {
		t.Errorf("the first batch is [%s]", got)
	}
	r.expect("b c")
}

func TestSmallWindowReadNeedsNoTemporaryFile(t *testing.T) {
	o := newOutbox(t)
	o.Exec("ALTER DATABASE " + o.Name + " SET temp_file_limit = '1MB'")
	r := o.trickling()
	o.Exec(insert("a", "b", "c") + "UPDATE outbox SET payload = to_jsonb(repeat('x', 5 << 20))")
	r.expect("a b c")
}

func TestSmallWindowReadThatWaitedForALockSeesThatTheTableChanged(t *testing.T) {
	for name, change := range map[string]string{
		"truncated": "TRUNCATE outbox RESTART IDENTITY;",
		"replaced":  "ALTER TABLE outbox RENAME TO old; CREATE TABLE outbox (LIKE old INCLUDING ALL);",
	} {
		t.Run(name, func(t *testing.T) {
			o := newOutbox(t)
			r := o.trickling()
			o.Exec(insert("prepares"))
			r.expect("prepares")
			changer := o.Session()
			changer.Exec("BEGIN;" + change + insert("stranger"))
			outcome := make(chan error, 1)
			go func() {
				_, err := r.Next(t.Context())
				outcome <- err
			}()
			testkit.Eventually(t, "the reader waits for the lock", func() bool {
				return o.Number("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'relation' AND datname = current_database()") == 1
			})
			changer.Exec("COMMIT")
			if err := <-outcome; err == nil || !strings.Contains(err.Error(), "restarted") {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestSmallWindowReadDoesNotRepeatARowWithTheSameSeq(t *testing.T) {
	o := newOutbox(t)
	o.Exec("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey; CREATE INDEX ON outbox (seq); ALTER TABLE outbox ALTER seq SET INCREMENT BY 2")
	r := o.trickling()
	o.Exec("INSERT INTO outbox (seq, aggregate_type, aggregate_id, event_type) OVERRIDING SYSTEM VALUE VALUES (1, 'flight', '2', 'twin')")
	r.expect("twin")
}

func TestSmallWindowReadGivesWayAtTextThatIsNotUTF8(t *testing.T) {
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	database.Exec("CREATE DATABASE raw_text ENCODING SQL_ASCII TEMPLATE template0")
	database.URL = database.Server.URL("raw_text")
	o := outboxIn(t, database)
	r := o.trickling()
	o.Exec(insert("a", "bad", "b") + `UPDATE outbox SET aggregate_id = convert_from('\xff', 'SQL_ASCII') WHERE event_type = 'bad'`)
	if events := r.catchUp(); len(events) != 3 || events[1].Fault == nil || !strings.Contains(events[1].Err().Error(), "UTF-8") {
		t.Errorf("read [%s]", names(events))
	}
}
