package integration

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/integration/testbed/natstest"
	"github.com/relay/relay/internal/testkit"
)

// awkward is in every password, and so must be in no log.
const awkward = `hunter2@/:#%' ,`

func (d *deployment) writeInPlace(name, content string) {
	testkit.Check(d.t, os.WriteFile(filepath.Join(d.dir, name), []byte(content), 0o600))
}

func (d *deployment) renameOver(name, content string) {
	d.writeInPlace(name+".new", content)
	testkit.Check(d.t, os.Rename(filepath.Join(d.dir, name+".new"), filepath.Join(d.dir, name)))
}

// swapLink replaces a symbolic link in one step, as Kubernetes does.
func (d *deployment) swapLink(name, content string) {
	target := rand.Text()
	d.writeInPlace(target, content)
	testkit.Check(d.t, os.Symlink(target, filepath.Join(d.dir, name+".new")))
	testkit.Check(d.t, os.Rename(filepath.Join(d.dir, name+".new"), filepath.Join(d.dir, name)))
}

// passwordUser is a role of its own, on a server that asks for its password.
type passwordUser struct {
	*deployment
	name string
}

func newPasswordUser(t *testing.T, server *testbed.SecuredPostgres) passwordUser {
	u := passwordUser{newDeployment(t, server.Postgres), "u" + strings.ToLower(rand.Text())}
	u.lease = "30s" // A lease that ran out on a busy machine would repeat events.
	u.Exec("CREATE ROLE " + u.name + " LOGIN SUPERUSER")
	return u
}

// newPassword makes the server refuse the previous one.
func (u passwordUser) newPassword() string {
	password := awkward + rand.Text()
	u.Exec(fmt.Sprintf("ALTER ROLE %s PASSWORD $$%s$$", u.name, password))
	return password
}

func (u passwordUser) disconnect() {
	u.Exec(fmt.Sprintf("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '%s'", u.name))
}

func (u passwordUser) url(password, options string) string {
	return fmt.Sprintf("postgres://%s%s@%s/%s%s", u.name, password, testbed.Loopback(u.Server.Port), u.Name, options)
}

func signedWebhook(t *testing.T, keys string) (*hooktest.Receiver, destination) {
	receiver := hooktest.Start(t)
	return receiver, destination{fmt.Sprintf("type: webhook, url: %q, secret: %q%s", receiver.URL, hooktest.Secret, keys), receiver.Read}
}

func (p *process) expectNoSecretShown() {
	p.t.Helper()
	_, status, _ := testbed.Get(p.port, "/api/status")
	if strings.Contains(p.Log()+status, "hunter2") {
		p.t.Error("a secret is in the log or the status")
	}
}

func TestPostgresLoginsRotate(t *testing.T) {
	t.Parallel()
	identity := testbed.NewCertificate(t)
	server := testbed.Own(testbed.StartSecuredPostgres(identity))(t)
	for name, source := range map[string]func(string) string{"polling": polling, "WAL": streaming} {
		t.Run("a password file under load, "+name, func(t *testing.T) {
			t.Parallel()
			rotateUnderLoad(t, newPasswordUser(t, server), source)
		})
	}

	t.Run("passfile and sslrootcert", func(t *testing.T) {
		t.Parallel()
		u := newPasswordUser(t, server)
		rotate := func() { u.renameOver("pgpass", "*:*:*:*:"+strings.ReplaceAll(u.newPassword(), ":", `\:`)+"\n") }
		trust := func(c testbed.Certificate) {
			u.renameOver("root.pem", string(testkit.Must(os.ReadFile(c.CertFile))(t)))
		}
		rotate()
		trust(identity)
		u.configure(streaming(u.url("", "?passfile=pgpass&sslmode=verify-full&sslrootcert=root.pem")), printed)
		u.expect(0, "init")
		trust(testbed.NewCertificate(t))
		daemon := u.daemon()
		daemon.awaitReadiness(http.StatusServiceUnavailable, "halted")
		trust(identity)
		rotate()
		committed := u.insert("a1")
		daemon.await(func() error { return contains(daemon.Output(), committed[0].ID) })
		daemon.expectNoSecretShown()
	})

	t.Run("a route that is stopping has the new password", func(t *testing.T) {
		t.Parallel()
		u := newPasswordUser(t, server)
		receiver, sink := signedWebhook(t, ", timeout: 5m")
		u.renameOver("db", u.newPassword())
		u.configure(polling(u.url(":${file:db}", "")), sink)
		u.expect(0, "init")
		committed, answer := u.insert("a1"), make(chan struct{})
		release := sync.OnceFunc(func() { close(answer) })
		defer release()
		receiver.Fail(func(http.ResponseWriter, *http.Request) bool { <-answer; return false })
		daemon := u.daemon()
		testkit.Eventually(t, "a call is open", func() bool { return receiver.Requests.Load() > 0 })
		u.renameOver("db", u.newPassword())
		daemon.awaitLog("reloaded the config")
		u.disconnect()
		release()
		committed = append(committed, u.insert("a2")...)
		testkit.Eventually(t, "both have arrived", func() bool { return len(receiver.Stored()) == 2 })
		if u.judge(committed, testkit.Must(receiver.Read())(t)); strings.Contains(daemon.Log(), "without a last checkpoint") {
			t.Error("the route could not store its last checkpoint")
		}
	})
}

func rotateUnderLoad(t *testing.T, u passwordUser, source func(string) string) {
	receiver, sink := signedWebhook(t, ", timeout: 5m")
	password := u.newPassword()
	u.writeInPlace("db", password+"\n")
	u.configure(source(u.url(":${file:db}", "")), sink)
	u.expect(0, "init")
	u.writeInPlace("db", "hunter2 is wrong")
	app, daemon := u.book(), u.daemon()
	awaitMore := func() {
		t.Helper()
		before := len(receiver.Stored())
		daemon.await(func() error {
			if len(receiver.Stored()) < before+20 {
				return fmt.Errorf("fewer than 20 events after the first %d", before)
			}
			return nil
		})
	}
	daemon.awaitReadiness(http.StatusServiceUnavailable, "halted")
	daemon.expectNoSecretShown()
	u.writeInPlace("db", "\ufeff"+password+"\r\n")
	awaitMore()
	stored := func() []string {
		return testbed.Column[string](u.Database, "SELECT concat(route, generation, scope, notes->>'identity') FROM relay.routes ORDER BY route")
	}
	before := fmt.Sprint(stored())

	testkit.Check(t, os.Remove(filepath.Join(u.dir, "db")))
	daemon.awaitLog("the previous value stays in force")
	u.writeInPlace("relay.yaml", "pipelines: {app: {sorce: {}}}")
	daemon.awaitMetric("relay_config_valid", equals(0))
	for _, write := range []func(name, content string){u.renameOver, u.swapLink} {
		const epoch = "SELECT max(epoch) FROM relay.routes"
		term := u.Number(epoch)
		write("db", u.newPassword())
		testkit.Eventually(t, "the route has started again", func() bool { return u.Number(epoch) > term })
		awaitMore()
	}
	if repeats := receiver.Repeats.Load(); repeats > 0 || fmt.Sprint(stored()) != before {
		t.Errorf("%d repeats, and the route %s became %s", repeats, before, stored())
	}

	// This time the file comes late, and relay has no connection left.
	password = u.newPassword()
	u.disconnect()
	daemon.awaitReadiness(http.StatusServiceUnavailable, "halted")
	u.swapLink("db", password)
	awaitMore()
	daemon.expectNoSecretShown()
	daemon.stopCleanly()
	u.configure(source(u.url(":${file:db}", "")), sink)
	u.audit(app, sink)
}

// guardedWebhook answers 401 unless a request has the token that was stored last.
func guardedWebhook(t *testing.T) (*hooktest.Receiver, *atomic.Pointer[string], destination) {
	receiver, sink := signedWebhook(t, ", authorization: Bearer ${file:token}")
	token := new(atomic.Pointer[string])
	token.Store(new("hunter2-the-first-token"))
	receiver.Fail(func(w http.ResponseWriter, request *http.Request) bool {
		refused := request.Header.Get("Authorization") != "Bearer "+*token.Load()
		if refused {
			w.WriteHeader(http.StatusUnauthorized)
		}
		return refused
	})
	return receiver, token, sink
}

func TestSinkLoginsRotateAndLeaveOtherRoutesAlone(t *testing.T) {
	t.Parallel()
	receiver, token, hook := guardedWebhook(t)
	broker := natstest.Start(t, func(options *server.Options) { options.Username, options.Password = "relay", awkward })
	stream := broker.NewStream(jetstream.StreamConfig{}, nats.UserInfo("relay", awkward))
	subject := destination{yaml: fmt.Sprintf("type: nats, subject: events.a, url: 'nats://relay:${file:nats}@%s'", strings.TrimPrefix(broker.URL, "nats://"))}
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.lease = "30s"
	d.writeInPlace("token", *token.Load())
	d.writeInPlace("nats", awkward)
	d.configure(polling(d.URL), hook, subject, printed)
	d.expect(0, "init")
	d.writeInPlace("nats", "hunter2 is wrong")
	daemon, committed := d.daemon(), d.insert("a1")
	daemon.awaitMetric("relay_events_delivered_total", atLeast(1), "s1")
	daemon.awaitMetric("relay_events_delivered_total", atLeast(1), "s3")
	daemon.awaitLog("check the credentials in url")
	const epoch = "SELECT epoch FROM relay.routes WHERE route = 'app/s3'"
	term := d.Number(epoch)

	token.Store(new("hunter2-the-second-token"))
	committed = append(committed, d.insert("a2")...)
	daemon.awaitLog("401 Unauthorized")
	// No header can hold this value. It must not keep the other file from being followed.
	d.renameOver("token", "hunter2\nhunter2")
	d.renameOver("nats", awkward)
	daemon.awaitLog("cannot use a file's new value")
	testkit.Eventually(t, "NATS has both", func() bool { return testkit.Must(stream.Info(t.Context()))(t).State.Msgs == 2 })
	d.renameOver("token", *token.Load())
	testkit.Eventually(t, "the webhook has both", func() bool { return len(receiver.Stored()) == 2 })
	if d.judge(committed, testkit.Must(receiver.Read())(t)); receiver.Repeats.Load() > 0 || d.Number(epoch) != term {
		t.Error("an event was repeated, or the route that has no secret was restarted")
	}

	// An edit that names a file which is not there yet applies once it is.
	d.configure(polling(d.URL), hook, subject, destination{yaml: "type: stdout, timeout: ${file:late}"})
	daemon.awaitMetric("relay_config_valid", equals(0))
	d.renameOver("late", "7s")
	daemon.awaitMetric("relay_config_valid", equals(1))
	daemon.expectNoSecretShown()
}

func TestDrainAndReplayCarryOnAfterARotation(t *testing.T) {
	t.Parallel()
	receiver, sink := signedWebhook(t, ", authorization: Bearer ${file:token}")
	d := newDeployment(t, testbed.SharedPostgres(t))
	d.writeInPlace("token", "first")
	d.configure(polling(d.URL), sink)
	d.expect(0, "init")
	d.insert("a1", "a2")
	for _, command := range [][]string{{"run", "--drain"}, {"replay", "app/s1", "--from", "earliest"}} {
		next := rand.Text()
		var accepted atomic.Int64
		receiver.Fail(func(w http.ResponseWriter, request *http.Request) bool {
			if request.Header.Get("Authorization") == "Bearer "+next {
				accepted.Add(1)
				return false
			}
			d.renameOver("token", next)
			w.WriteHeader(http.StatusUnauthorized)
			return true
		})
		if d.expect(0, command...); accepted.Load() != 2 {
			t.Errorf("%s sent %d events", command, accepted.Load())
		}
	}
}
