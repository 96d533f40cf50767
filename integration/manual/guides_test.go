package manual

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func TestPythonGuides(t *testing.T) {
	t.Parallel()
	for page, scheme := range map[string]string{"django.md": "postgres://", "sqlalchemy.md": "postgresql+psycopg://"} {
		t.Run(page, func(t *testing.T) {
			t.Parallel()
			database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
			url := strings.Replace(database.URL, "postgres://", scheme, 1)
			printed := newShell(t, "DATABASE_URL="+url).withPython().run(readPage(t, "guides/"+page))
			checkBookings(t, database, printed)
		})
	}
}

func TestSpringGuide(t *testing.T) {
	t.Parallel()
	steps := readPage(t, "guides/spring.md")
	pom := slices.IndexFunc(steps, func(each step) bool { return each.path == "pom.xml" })
	if pom < 0 {
		t.Fatal("the guide has no pom.xml")
	}
	repository := testkit.Must(testbed.MavenRepository(steps[pom].text))(t)
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	reader := newShell(t,
		fmt.Sprintf("DATABASE_URL=jdbc:postgresql://%s/%s?user=postgres", testbed.Loopback(database.Server.Port), database.Name),
		"MAVEN_OPTS=-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Dmaven.repo.local="+repository)
	testkit.Check(t, os.Mkdir(filepath.Join(reader.dir, ".mvn"), 0o755))
	testkit.Check(t, os.WriteFile(filepath.Join(reader.dir, ".mvn", "maven.config"), []byte("--offline\n"), 0o644))
	checkBookings(t, database, reader.run(steps))
}

func TestTestingInCIGuide(t *testing.T) {
	t.Parallel()
	database := testbed.NewDatabase(t, testbed.SharedPostgres(t))
	newShell(t, "DATABASE_URL="+database.URL).withPython().run(readPage(t, "guides/testing-in-ci.md"))
}

// checkBookings checks the result of a framework guide. Each books the seats 12A, 12B and 12C, and rolls 12B back.
func checkBookings(t *testing.T, database *testbed.Database, printed string) {
	var envelopes strings.Builder
	for line := range strings.Lines(printed) {
		if strings.HasPrefix(line, `{"id":`) {
			envelopes.WriteString(line)
		}
	}
	var got []string
	for _, message := range testkit.Must(testbed.EnvelopeMessages(envelopes.String()))(t) {
		var payload struct{ Seat string }
		testkit.Check(t, json.Unmarshal(message.Body, &payload))
		headers := message.Headers
		got = append(got, strings.Join([]string{headers["id"], headers["aggregate_type"], headers["aggregate_id"], headers["event_type"], payload.Seat}, " "))
	}
	ids := testbed.Column[string](database, "SELECT id::text FROM outbox ORDER BY seq")
	if len(ids) != 2 {
		t.Fatalf("the outbox has %d rows, want 2", len(ids))
	}
	if want := []string{ids[0] + " flight RL101 FlightBooked 12A", ids[1] + " flight RL101 FlightBooked 12C"}; !slices.Equal(got, want) {
		t.Errorf("relay printed %q, want %q", got, want)
	}

	for _, fact := range []struct{ what, query string }{
		{"seats sold", "SELECT seats_sold::bigint FROM flights"},
		{"triggers on the outbox", "SELECT count(*) FROM pg_trigger WHERE tgrelid = 'outbox'::regclass AND tgname IN ('relay_delete', 'relay_truncate')"},
		// The last event has the number 3 only if the rolled-back INSERT reached Postgres.
		{"difference of the two events' seq", "SELECT max(seq) - min(seq) FROM outbox"},
	} {
		if got := database.Number(fact.query); got != 2 {
			t.Errorf("%s: got %d, want 2", fact.what, got)
		}
	}
}
