package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/kafka"
)

// secured is the two servers. Each subtest has users of its own, so that none profits from another's privileges.
type secured struct {
	identity testbed.Certificate
	postgres *testbed.SecuredPostgres
	kafka    *testbed.SecuredKafka
}

// privileged is a source, and which of the manual's grants its daemon gets.
type privileged struct {
	name, keys string
	// grants has, for each page, the comments of the statements to take beside those that have none.
	grants map[string][]string
	// left counts the rows that relay is to remove, if it removes any.
	left string
}

var privilegedSources = []privileged{
	{name: "cursor", keys: "type: postgres-poll", grants: map[string][]string{"reference/postgres.md": {"to poll", "optional"}}},
	{
		name: "retention", keys: "type: postgres-poll, retention: 1ms", grants: map[string][]string{"reference/postgres.md": {"to poll", "for retention"}},
		left: "SELECT count(*) FROM outbox",
	},
	{
		name: "deleting", keys: "type: postgres-poll, progress: delete", grants: map[string][]string{"reference/postgres.md": nil, "reference/existing-tables.md": {"delete"}},
		left: "SELECT count(*) FROM outbox",
	},
	{
		name: "marking", keys: "type: postgres-poll, progress: mark", grants: map[string][]string{"reference/postgres.md": nil, "reference/existing-tables.md": {"mark"}},
		left: "SELECT count(*) FROM outbox WHERE processed_at IS NULL",
	},
	{name: "wal", keys: "type: postgres-wal", grants: map[string][]string{"reference/postgres.md": nil, "reference/wal.md": {"for each table"}}},
	{name: "messages", keys: "type: postgres-wal, capture: messages", grants: map[string][]string{"reference/postgres.md": nil, "reference/wal.md": nil}},
	{name: "changes", keys: "type: postgres-wal, capture: changes, tables: [outbox]", grants: map[string][]string{"reference/postgres.md": nil, "reference/wal.md": {"for each table"}}},
}

func TestLeastPrivilege(t *testing.T) {
	t.Parallel()
	users := []string{"login", "transactor"}
	for _, source := range privilegedSources {
		users = append(users, source.name+"_owner", source.name+"_user")
	}
	s := secured{identity: testbed.NewCertificate(t)}
	s.postgres = testbed.Own(testbed.StartSecuredPostgres(s.identity, users...))(t)
	s.kafka = testbed.Own(testbed.StartSecuredKafka(s.identity, users...))(t)
	for _, source := range privilegedSources {
		t.Run(source.name, func(t *testing.T) { s.relays(t, source) })
	}
	t.Run("logins", s.logins)
	t.Run("transaction in doubt", s.transactionInDoubt)
}

// topic makes one on which the user has the manual's ACLs for the purposes.
func (s secured) topic(t *testing.T, user string, purposes ...string) string {
	topic := testbed.Name(t)
	testkit.Check(t, s.kafka.CreateTopic(topic, 2))
	s.allow(t, user, topic, purposes...)
	return topic
}

func (s secured) allow(t *testing.T, user, topic string, purposes ...string) {
	for _, purpose := range purposes {
		for _, acls := range documentedACLs(t, purpose, topic) {
			testkit.Check(t, s.kafka.Allow(user, acls))
		}
	}
}

func (s secured) sink(topic, mechanism, user, password string) destination {
	return destination{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: %s, tls: {ca_file: %q}, sasl: {mechanism: %s, username: %s, password: %s}",
		s.kafka.SASLAddress, topic, s.identity.CertFile, mechanism, user, password)}
}

var transacting = []string{"Send", "Send `exactly_once`", "Create that topic, unless you do"}

func (s secured) relays(t *testing.T, source privileged) {
	d, owner, user := newDeployment(t, s.postgres.Postgres), source.name+"_owner", source.name+"_user"
	_, streams := source.grants["reference/wal.md"]
	port := s.postgres.Pooler.Port
	if streams {
		port = s.postgres.Port
	}
	topic := s.topic(t, user, transacting...)
	sink := s.sink(topic, "scram-sha-512", user, testbed.Password)
	sink.yaml += fmt.Sprintf(", exactly_once: true, transactions_topic: %s-tokens", topic)
	become := func(role, keys string) {
		d.configure(fmt.Sprintf("%s, url: %q", keys, s.postgres.UserURL(role, port, d.Name)), sink)
	}
	grant := func(role string) {
		for page, purposes := range source.grants {
			if role == "relay_owner" {
				purposes = nil
			}
			d.Exec(strings.NewReplacer("relay_owner", owner, "relay_user", user, "DATABASE app", "DATABASE "+d.Name).Replace(documentedGrants(t, page, role, purposes...)))
		}
	}

	// Postgres gives everyone these by default, the second only before version 15.
	d.Exec("REVOKE TEMPORARY ON DATABASE " + d.Name + " FROM PUBLIC; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
	grant("relay_owner")
	become(owner, "type: postgres-poll")
	d.expect(0, "init")
	d.expect(0, "teardown", "app/s1", "--yes")
	d.Exec("ALTER TABLE outbox ADD processed_at timestamptz")
	committed := d.insert("a1", "b1")
	become(owner, source.keys)
	d.expect(0, "init")
	if source.name == "messages" {
		d.Exec(emitInstead)
		committed = d.insert("a1", "b1")
	}

	become(user, source.keys)
	testkit.Check(t, contains(d.expect(1, "run", "--drain").Log(), "grant the privileges"))
	grant("relay_user")
	d.drain()
	committed = append(committed, d.insert("a2", "b2")...)
	d.drain()
	for _, command := range []string{"doctor", "status", "parked list", "parked retry app/s1", "pause app/s1", "resume app/s1", "checkpoint list"} {
		d.expect(0, strings.Fields(command)...)
	}
	if sent := testkit.Must(s.kafka.Read(topic))(t); len(sent) != len(committed) {
		t.Fatalf("%d of %d events arrived", len(sent), len(committed))
	} else if source.name != "changes" {
		d.judge(committed, sent)
	}
	if source.left != "" {
		testkit.Eventually(t, "the rows are removed", func() bool {
			d.drain()
			return d.Number(source.left) == 0
		})
	} else {
		s.goesBack(d, user, topic)
	}

	if streams {
		become(owner, source.keys)
	}
	d.expect(0, "checkpoint", "reset", "app/s1", "--to", "earliest", "--yes")
	if streams {
		become(user, source.keys)
		testkit.Check(t, contains(d.expect(1, "teardown", "app/s1", "--yes").Log(), "as the user who ran `relay init`"))
		become(owner, source.keys)
	}
	d.expect(0, "teardown", "app/s1", "--yes")
}

// goesBack runs the commands that read history.
func (s secured) goesBack(d *deployment, user, topic string) {
	d.expect(0, "checkpoint", "save", "app/s1", "before")
	d.insert("c1")
	d.drain()
	d.expect(0, "tail", "--from", "before", "-n", "1")
	d.expect(0, "replay", "app/s1", "--from", "before")
	testkit.Check(d.t, contains(d.expect(1, "verify", "app/s1", "--from", "before").Log(), "takes the permission Read"))
	s.allow(d.t, user, topic, "Run `relay verify`")
	d.expect(0, "verify", "app/s1", "--from", "before")
	d.expect(0, "checkpoint", "drop", "app/s1", "before")
}

// logins also shows that the servers refuse what they should, without which the other subtests would prove nothing.
func (s secured) logins(t *testing.T) {
	topic, forbidden := s.topic(t, "login", "Send"), s.topic(t, "login")
	s.allow(t, "CN=testbed", topic, "Send")
	sinks := []destination{{yaml: fmt.Sprintf("type: kafka, brokers: [%q], topic: %s, tls: {ca_file: %[3]q, cert_file: %[3]q, key_file: %[4]q}",
		s.kafka.MutualAddress, topic, s.identity.CertFile, s.identity.KeyFile)}}
	for _, mechanism := range []string{"plain", "scram-sha-256", "scram-sha-512"} {
		sinks = append(sinks, s.sink(topic, mechanism, "login", testbed.Password))
	}
	d := deployOn(t, s.postgres.Postgres, sinks...)
	d.insert("a1")
	d.drain()
	if sent := testkit.Must(s.kafka.Read(topic))(t); len(sent) != len(sinks) {
		t.Errorf("%d of %d sinks sent the event", len(sent), len(sinks))
	}

	const wrong = "not-the-password"
	refused := func(source string, sink destination, reason string) {
		t.Helper()
		d.configure(polling(source), sink)
		if log := d.expect(1, "init").Log(); !strings.Contains(log, reason) || strings.Contains(log, wrong) || strings.Contains(log, testbed.Password) {
			t.Errorf("want %q and no password in %s", reason, log)
		}
	}
	refused(d.URL, s.sink(topic, "scram-sha-512", "login", wrong), "check the sink's sasl settings")
	refused(d.URL, s.sink(forbidden, "scram-sha-512", "login", testbed.Password), "the permissions listed in docs/reference/sinks.md")
	for port, needsTLS := range map[int]string{s.postgres.Port: "no encryption", s.postgres.Pooler.Port: "SSL required"} {
		url := s.postgres.UserURL("login", port, d.Name)
		refused(strings.Replace(url, testbed.Password, wrong, 1), printed, "authentication failed")
		refused(strings.Replace(url, "verify-full", "disable", 1), printed, needsTLS)
	}
}

// transactionInDoubt asks what a successor does after a crash, which is the only reading of the transactions_topic.
func (s secured) transactionInDoubt(t *testing.T) {
	topic := s.topic(t, "transactor", transacting...)
	sink := testkit.Must(kafka.New(kafka.Config{
		Brokers: []string{s.kafka.SASLAddress}, Topic: topic, ExactlyOnce: true, TransactionsTopic: topic + "-tokens",
		TLS: &kafka.TLS{CAFile: s.identity.CertFile}, SASL: &kafka.SASL{Mechanism: "scram-sha-256", Username: "transactor", Password: testbed.Password},
	}))(t)
	first := sinkdriver.Connect(t, sink).Writer.Features().Transactor
	token := testkit.Must(first.Prepare(t.Context()))(t)
	testkit.Check(t, first.Commit(t.Context()))
	successor := sinkdriver.Connect(t, sink).Writer.Features().Transactor
	if !testkit.Must(successor.Committed(t.Context(), token))(t) {
		t.Error("the commit was not found")
	}
}
