package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/internal/testkit"
)

// parkMapped parks one event under a mapping. The row's columns "email" and "private" have the word "classified".
func parkMapped(t *testing.T, source func(string) string, columns string) (*deployment, *hooktest.Receiver) {
	receiver := hooktest.Start(t)
	receiver.Fail(func(w http.ResponseWriter, _ *http.Request) bool {
		w.WriteHeader(http.StatusUnprocessableEntity)
		return true
	})
	d := deployWith(t, source, "", webhookAt(receiver))
	d.Exec("ALTER TABLE outbox ADD email text, ADD private text, ADD region text")
	d.configure(source(d.URL)+", "+columns, webhookAt(receiver))
	d.drain()
	d.Exec(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, headers, email, private, region)
		VALUES ('order', 'a', 'made', '{}', '{"own": "written"}', 'classified-email', 'classified-text', 'north')`)
	d.drain()
	receiver.Fail(nil)
	return d, receiver
}

// shownParked is all that the commands show of the one parked event.
func (d *deployment) shownParked() string {
	d.t.Helper()
	entries := d.parked()
	if len(entries) != 1 {
		d.t.Fatalf("parked %+v, want one event", entries)
	}
	return d.expect(0, "parked", "list", "--json").Output() + d.expect(0, "parked", "show", "app/s1", entries[0].ID).Output()
}

func expectUnclassified(t *testing.T, text string, wanted ...string) {
	t.Helper()
	if strings.Contains(text, "classified") {
		t.Errorf("an unmapped column is in %s", text)
	}
	for _, want := range wanted {
		testkit.Check(t, contains(text, want))
	}
}

func sentTo(receiver *hooktest.Receiver) (text string) {
	for _, request := range receiver.Stored() {
		text += fmt.Sprintf("%s %v %s\n", request.Target, request.Header, request.Body)
	}
	return text
}

func TestParkedEventLosesTheHeaderOfAnUnmappedColumn(t *testing.T) {
	t.Parallel()
	onEachPostgresSource(t, func(t *testing.T, source func(string) string) {
		d, receiver := parkMapped(t, source, "columns: {aggregate_type: private, extra_headers: ['email:contact', region]}")
		d.Exec("ALTER TABLE outbox RENAME region TO area")
		d.configure(source(d.URL)+", constants: {aggregate_type: fixed}, columns: {extra_headers: ['area:region']}", webhookAt(receiver))
		expectUnclassified(t, d.shownParked(), "written", "north")
		d.drain()
		expectUnclassified(t, sentTo(receiver), "/fixed", "written", "north")
	})
}

func TestParkedEventWithAnUnmappedPayloadStaysParked(t *testing.T) {
	t.Parallel()
	const mapped = "columns: {payload: private, aggregate_id: email}"
	d, receiver := parkMapped(t, polling, mapped)
	target := hooktest.Start(t)
	d.pipelineKeys = "targets: {dead: {" + webhookAt(target).yaml + "}}"
	d.configure(polling(d.URL), destination{yaml: webhookAt(receiver).yaml + ", on_reject: dead_letter, dead_letter: dead"})
	expectUnclassified(t, d.drain().Log()+d.shownParked()+sentTo(receiver)+sentTo(target), "no longer maps")
	d.configure(polling(d.URL)+", "+mapped, webhookAt(receiver))
	d.drain()
	testkit.Check(t, contains(sentTo(receiver), "classified-text"))
}

func TestEventParkedWithoutItsColumnsLosesTheHeaderOfAnUnmappedColumn(t *testing.T) {
	t.Parallel()
	d, receiver := parkMapped(t, polling, "columns: {extra_headers: ['email:contact', private, region]}")
	// The first release did not store this field.
	d.Exec(`UPDATE relay.parked SET body = convert_to(replace(convert_from(body, 'UTF8'), '"origin":', '"unused":'), 'UTF8')`)
	d.configure(polling(d.URL)+", columns: {extra_headers: [region]}", webhookAt(receiver))
	d.drain()
	expectUnclassified(t, sentTo(receiver), "written", "north")
}
