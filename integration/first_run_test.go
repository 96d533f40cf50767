package integration

import "testing"

func TestRowsRemovedBeforeTheFirstRunAreAGap(t *testing.T) {
	t.Parallel()
	for removal, reason := range map[string]string{"DELETE FROM outbox": "DELETE removed rows", "TRUNCATE outbox": "TRUNCATE removed rows"} {
		d := deploy(t, printed)
		d.insert("a1")
		d.Exec(removal)
		left := d.insert("a2")
		d.expect(0, "init")
		d.expectGap(reason)
		d.expect(0, "checkpoint", "reset", "app/s1", "--to", "checkpoint", "--yes")
		d.expectOnce(left, d.drain())
	}
}

func TestRowsRemovedBeforeTheFirstRunFromLatestAreNoGap(t *testing.T) {
	t.Parallel()
	d := deploy(t, printed)
	d.insert("a1")
	d.Exec("DELETE FROM outbox")
	d.configure(polling(d.URL)+", start: latest", printed)
	d.drain()
	d.expectOnce(d.insert("a2"), d.drain())
}
