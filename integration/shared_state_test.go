package integration

import (
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/internal/testkit"
)

func TestReloadThatAddsAnOldNameBackGivesEachRouteItsOwnState(t *testing.T) {
	t.Parallel()
	sink := webhookAt(hooktest.Start(t))
	before := deploy(t, sink)
	before.lease = "1m"
	before.configure(polling(before.URL), sink)
	before.daemon().awaitReadiness(http.StatusOK, "app/s1 running")
	after := before.another()
	after.configure(polling(after.URL), sink)
	after.renameInConfig("s1", "s2")
	renamed := after.daemon()
	renamed.awaitReadiness(http.StatusOK, "app/s2 standby")

	after.configure(polling(after.URL), sink, sink)
	renamed.Signal(syscall.SIGHUP)
	renamed.awaitReadiness(http.StatusOK, "app/s2 running")
	if keys := testbed.Column[string](after.Database, "SELECT route FROM relay.routes WHERE route = 'app/s2'"); len(keys) != 1 {
		t.Error("app/s2 has no state of its own")
	}
}

func withToken(receiver *hooktest.Receiver, token string) destination {
	return destination{webhookAt(receiver).yaml + ", authorization: Bearer " + token, receiver.Read}
}

const firstToken, secondToken = "k3Jx9QmZ7pLw2VtB8nRc", "Yh5Ds1GfA6uEo4XiN0qT"

func TestSinkWithAnotherTokenIsNoRename(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	d := deploy(t, withToken(receiver, firstToken))
	d.insert("a1")
	d.drain()
	d.renameInConfig("s1", "renamed")
	d.drain()
	d.configure(polling(d.URL), withToken(receiver, secondToken))
	d.renameInConfig("s1", "renamed")
	if log := d.drain().Log(); strings.Contains(log, "another destination") || receiver.Requests.Load() != 1 {
		t.Fatalf("%d requests after a rename and a rotation; the log is %q", receiver.Requests.Load(), log)
	}
	d.configure(polling(d.URL), withToken(receiver, firstToken))
	d.renameInConfig("s1", "tenant")
	if d.drain(); receiver.Requests.Load() != 2 {
		t.Error("the new sink did not get the earlier event")
	}
}

func TestTwoConfigsThatDifferInATokenReportAConflict(t *testing.T) {
	t.Parallel()
	receiver := hooktest.Start(t)
	d := deploy(t, withToken(receiver, firstToken))
	d.lease = "1m"
	d.configure(polling(d.URL), withToken(receiver, firstToken))
	d.daemon().awaitReadiness(http.StatusOK, "running")
	other := d.another()
	other.configure(polling(d.URL), withToken(receiver, secondToken))
	testkit.Check(t, contains(other.expect(1, "run", "--drain").Log(), "another login"))
}
