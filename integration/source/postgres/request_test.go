package postgres_test

import (
	"bytes"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/source/postgres"
)

func TestPollThatIsCutOffInItsRequestHoldsNoLock(t *testing.T) {
	t.Parallel()
	for _, progress := range []string{"cursor", "delete"} {
		t.Run(progress, func(t *testing.T) {
			t.Parallel()
			testbed.OnEachLink(t, func(t *testing.T, database *testbed.Database, link *testbed.Link, url string) {
				o := outboxIn(t, database)
				o.configure(postgres.PollConfig{URL: url, Timeout: stallTimeout, Progress: progress})
				r := o.openRoute()
				o.Exec(insert("a"))
				r.expect("a")
				// Only a poll's request names a plan mode. All of it but the COMMIT reaches the server.
				stallDuring(t, database, link, testbed.Stall{Marker: "_plan", Before: "COMMIT"}, readUntilError(r))
			})
		})
	}
}

func TestValuesAreTheSameAsTextAndInBinaryForm(t *testing.T) {
	t.Parallel()
	testbed.OnEachLink(t, func(t *testing.T, database *testbed.Database, _ *testbed.Link, url string) {
		o := outboxIn(t, database)
		o.Exec("ALTER TABLE outbox ALTER payload TYPE bytea USING NULL; ALTER DATABASE " + database.Name + " SET bytea_output = 'escape'")
		o.configure(postgres.PollConfig{URL: url})
		start := o.locate(relay.Earliest)
		r := o.open(start)
		r.expect("")
		began := time.Now()
		var singly []*relay.Event
		for _, values := range []string{`'\x00ff', now()`, `'', '2001-02-03 04:05:06.07+02'`, `NULL, '0044-03-15 BC'`, `'a', '12345-01-01'`, `'\x5c', '1969-12-31 23:59:59.999999Z'`} {
			o.Exec("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, created_at) VALUES ('flight', '1', 'a', " + values + ")")
			singly = append(singly, r.expect("a")...)
		}
		for i, paged := range o.open(start).expect("a a a a a") {
			one := singly[i]
			rightTime := one.Time.Equal(paged.Time)
			if unusable := i == 2 || i == 3; unusable { // Such a row gets the time of reading.
				rightTime = one.Time.After(began) && paged.Time.After(one.Time) && paged.Time.Before(time.Now())
			}
			if one.ID != paged.ID || !rightTime || !bytes.Equal(one.Payload, paged.Payload) || (one.Payload == nil) != (paged.Payload == nil) {
				t.Errorf("event %d is %v when read alone, and %v in a page", i, one, paged)
			}
		}
	})
}
