package integration

import (
	"regexp"
	"slices"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func TestResetAfterASequenceRestartKeepsTheOrder(t *testing.T) {
	t.Parallel()
	advice := regexp.MustCompile(`DO \$relay\$.*END \$relay\$`)
	for name, c := range map[string]struct {
		progress, sql, refusal string
		newer                  []string
	}{
		"sequence behind":         {progress: "cursor", refusal: "would halt again"},
		"sequence behind, delete": {progress: "delete", refusal: "would halt again"},
		"both sides":              {progress: "cursor", newer: []string{"a6", "a7"}, refusal: "both sides"},
		"both sides, mark":        {progress: "mark", newer: []string{"a6", "a7"}, refusal: "both sides"},
		"both sides, no txid":     {progress: "delete", sql: "ALTER TABLE outbox DROP txid", newer: []string{"a6", "a7"}, refusal: "both sides"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, testbed.SharedPostgres(t))
			d.configure(polling(d.URL)+", progress: "+c.progress, printed)
			d.expect(0, "init")
			if c.sql != "" {
				d.Exec(c.sql)
			}
			before := testbed.Deliveries(d.expectOnce(d.insert("a1", "a2", "a3"), d.drain()))[2].Sequence
			d.Exec("DELETE FROM outbox")
			unread := d.insert("a4", "a5")
			d.Exec("ALTER TABLE outbox ALTER seq RESTART")
			unread = slices.Concat(unread, d.insert(c.newer...))
			d.expectGap("it was restarted")
			if c.newer != nil {
				// Moving the sequence on does not put the rows in order.
				d.Exec("SELECT setval('outbox_seq_seq', 5)")
				unread = slices.Concat(unread, d.insert("a8"))
			}

			reset := []string{"checkpoint", "reset", "app/s1", "--to", "earliest", "--yes"}
			refusal := d.expect(1, reset...).Log()
			testkit.Check(t, contains(refusal, c.refusal))
			d.Exec(advice.FindString(refusal))
			d.expect(0, reset...)
			sent := d.expectOnce(slices.Concat(unread, d.insert("a9")), d.drain())
			for _, delivery := range testbed.Deliveries(sent) {
				if delivery.Sequence <= before {
					t.Errorf("the sequence fell from %s to %s", before, delivery.Sequence)
				}
				before = delivery.Sequence
			}
		})
	}
}
