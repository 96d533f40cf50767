package postgres_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/source/postgres"
)

const (
	usersTable = `CREATE TABLE users (id int PRIMARY KEY, email text NOT NULL UNIQUE, name text); CREATE TABLE other (id int PRIMARY KEY);`

	identityOnEmail = "ALTER TABLE users REPLICA IDENTITY USING INDEX users_email_key;"
	primaryOnEmail  = "ALTER TABLE users DROP CONSTRAINT users_pkey, ADD PRIMARY KEY (email);"
)

func withoutEmail() postgres.WALConfig {
	config := changesOf("users", "other")
	config.ExcludeColumns = []string{"users.email"}
	return config
}

// expectNoEmail looks for the sign that every address in these tests has.
func (w *wal) expectNoEmail(events []*relay.Event) {
	w.t.Helper()
	for _, event := range events {
		if text := fmt.Sprintln(event.AggregateID, event.Headers, string(event.Payload), event.Err(), event.Ref()); strings.Contains(text, "@") {
			w.t.Fatalf("an address left in %s", text)
		}
	}
	if strings.Contains(string(w.at), "@") {
		w.t.Fatalf("an address is in the position %s", w.at)
	}
}

func (w *wal) reload(stub *relay.Event) *relay.Event {
	fetch := w.source.Features().Fetch
	return testkit.Must(fetch(w.t.Context(), stub))(w.t)
}

func TestKeyThatGainsAHiddenColumnIsNotSent(t *testing.T) {
	onlyName := changesOf("users", "other")
	onlyName.IncludeColumns = []string{"users.name"}
	for _, test := range []struct {
		name, alter, deleted string
		config               postgres.WALConfig
		behind               bool
	}{
		{"identity", identityOnEmail, "", withoutEmail(), false},
		{"renamed and behind", identityOnEmail + "ALTER TABLE users RENAME email TO mail;", "", withoutEmail(), true},
		{"primary key and behind", primaryOnEmail, "", withoutEmail(), true},
		{"full identity", primaryOnEmail + "ALTER TABLE users REPLICA IDENTITY FULL;", "1", withoutEmail(), false},
		{"not included", identityOnEmail, "", onlyName, false},
	} {
		t.Run(test.name, func(t *testing.T) {
			onWAL(t, usersTable, func(w *wal) {
				w.begin(test.config, relay.Latest)
				if w.expect(""); test.behind {
					w.close()
				}
				w.Exec("INSERT INTO users VALUES (1, 'a@x', 'n');" + strings.Replace(test.alter, "ALTER TABLE users RENAME", "UPDATE users SET email = 'b@x'; ALTER TABLE users RENAME", 1))
				if !strings.Contains(test.alter, "RENAME") {
					w.Exec("UPDATE users SET email = 'b@x'")
				}
				w.Exec("INSERT INTO users VALUES (2, 'c@x', 'n'); DELETE FROM users WHERE id = 1; INSERT INTO other VALUES (7)")
				events := w.expect("insert update insert delete insert")
				w.expectNoEmail(events)
				for i, id := range []string{"1", "1", "2", test.deleted, "7"} {
					if events[i].AggregateID != id || (events[i].Fault != nil) != (id == "") {
						w.t.Errorf("event %d has the key %q and the fault %v", i, events[i].AggregateID, events[i].Err())
					}
				}
				if test.deleted != "" {
					return
				}
				// The delete is not lost: the WAL has it for a config that lets its key be sent.
				w.configure(changesOf("users", "other"))
				testkit.Check(w.t, w.tryOpen())
				if event := w.reload(events[3]); event.Fault != nil || event.AggregateID != "b@x" {
					w.t.Errorf("read again, it is %+v", event)
				}
			})
		})
	}
}

func TestSnapshotSendsAndStoresNoHiddenKey(t *testing.T) {
	for _, alter := range []string{identityOnEmail, primaryOnEmail} {
		onWAL(t, usersTable+"INSERT INTO users SELECT n, n || '@x', 'n' FROM generate_series(1, 6) n", func(w *wal) {
			config := withoutEmail()
			config.BatchSize = 2
			w.begin(config, relay.Earliest)
			w.Exec(alter)
			events := w.some()
			w.expectNoEmail(events)
			w.close()
			events = append(events, w.catchUp()...)
			w.expectNoEmail(events)
			w.expectRebuilt("(SELECT id, name FROM users)", events)
		})
	}
}

func TestExcludedColumnIsKnownByItsPlace(t *testing.T) {
	const insert = "INSERT INTO users VALUES (1, 'a@x', 'n');"
	rename := func(from, to string) string { return "ALTER TABLE users RENAME " + from + " TO " + to + ";" }
	swap := rename("email", "spare") + rename("name", "email") + rename("spare", "name")
	for _, statements := range []string{rename("email", "mail") + insert + rename("mail", "email"), swap + insert + swap} {
		onWAL(t, usersTable, func(w *wal) {
			w.begin(withoutEmail(), relay.Latest)
			w.Exec(statements)
			w.expectNoEmail(w.expect("insert"))
		})
	}
	// The config follows a rename while the route is behind.
	onWAL(t, usersTable, func(w *wal) {
		config := withoutEmail()
		w.begin(config, relay.Latest)
		w.Exec(insert + rename("email", "mail"))
		config.ExcludeColumns = []string{"users.mail"}
		w.configure(config)
		w.expectChanges(`insert 1 {"before":null,"after":{"id":1,"name":"n"}}`)
	})
}

func TestRenamedExcludedColumnStaysHiddenAfterAReset(t *testing.T) {
	onWAL(t, usersTable+"INSERT INTO users VALUES (1, 'a@x', 'n')", func(w *wal) {
		w.begin(withoutEmail(), relay.Latest)
		w.Exec("INSERT INTO relay.routes (route, position) VALUES ('" + w.route + "', $p$" + string(w.at) + "$p$) ON CONFLICT (route) DO UPDATE SET position = excluded.position")
		w.Exec("ALTER TABLE users RENAME email TO old_email; ALTER TABLE users ADD email text")
		w.restart(relay.Earliest)
		w.expectChanges(`snapshot 1 {"before":null,"after":{"id":1,"name":"n"}}`)
	})
}

func TestRenamedKeyIsStillSentBesideIncludedColumns(t *testing.T) {
	onWAL(t, usersTable, func(w *wal) {
		config := changesOf("users")
		config.IncludeColumns = []string{"users.name"}
		w.begin(config, relay.Latest)
		w.Exec(`ALTER TABLE users RENAME id TO a; INSERT INTO users VALUES (1, 'a@x', 'n'); ALTER TABLE users RENAME a TO b; INSERT INTO users VALUES (2, 'b@x', 'n')`)
		w.expectChanges(`insert 1 {"before":null,"after":{"a":1,"name":"n"}}`, `insert 2 {"before":null,"after":{"b":2,"name":"n"}}`)
	})
}

func TestColumnListsAreRefusedForTablesThatShareRows(t *testing.T) {
	onWAL(t, "CREATE TABLE whole (id int PRIMARY KEY, email text) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF whole DEFAULT", func(w *wal) {
		for _, second := range []string{"part", "public.whole"} {
			config := changesOf("whole", second)
			config.ExcludeColumns = []string{second + ".email"}
			_, err := w.trySetUp(config)
			expectRefusal(w.t, err, "list only one of the two")
		}
	})
}

func TestMalformedOutboxRowHasOnlyMappedColumns(t *testing.T) {
	onWAL(t, "CREATE TABLE mine (aggregate_type text, event_type text, body text, tenant text, email text, aggregate_id text)", func(w *wal) {
		config := postgres.WALConfig{Table: "mine", Columns: postgres.Columns{Payload: "body", ExtraHeaders: []string{"tenant"}}}
		w.begin(config, relay.Latest)
		w.Exec(`INSERT INTO mine VALUES (NULL, 'bad', 'p', 'acme', 'a@x');
			ALTER TABLE mine RENAME body TO away; INSERT INTO mine VALUES ('k', 'unmapped', 'q', 'acme', 'b@x'); ALTER TABLE mine RENAME away TO body`)
		events := w.expect("bad unmapped")
		w.expectNoEmail(events)
		if got := fmt.Sprintln(string(events[0].Payload), events[0].Headers); got != `{"body":"p","event_type":"bad","tenant":"acme"} [{tenant acme}]`+"\n" {
			w.t.Errorf("the stub has %s", got)
		}
		// The second row's payload was in the mapped column, which had another name then.
		if string(events[1].Payload) != "q" || events[1].Fault != nil {
			w.t.Errorf("%+v", events[1])
		}

		stored := &relay.Event{Fault: &relay.Fault{Err: events[0].Err()}, Payload: []byte(`{"body":"p","email":"a@x"}`)}
		redactor := w.source.Features()
		if got := testkit.Must(redactor.Redact(w.t.Context(), []*relay.Event{stored}))(w.t)[0]; string(got.Payload) != `{"body":"p"}` {
			w.t.Errorf("a stub of an earlier release has %s", got.Payload)
		}
	})
}
