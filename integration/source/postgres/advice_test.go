package postgres_test

import (
	"regexp"
	"testing"

	"github.com/relay/relay/source/postgres"
)

var advisedSQL = regexp.MustCompile(`run (?:this migration: \x60)?((?:ALTER|CREATE) .*?)(?:\x60|\. Then|\. To|, and in|, or use|$|\n)`)

func TestFollowingTheSQLAdviceMakesATableFit(t *testing.T) {
	t.Parallel()
	const columns = "CREATE TABLE outbox (aggregate_type text, aggregate_id text, event_type text, payload jsonb)"
	for shape, table := range map[string]string{
		"plain":       columns,
		"partitioned": columns + " PARTITION BY LIST (aggregate_type); CREATE TABLE rest PARTITION OF outbox DEFAULT",
	} {
		for _, progress := range []string{"cursor", "delete", "mark"} {
			t.Run(shape+" "+progress, func(t *testing.T) {
				t.Parallel()
				config := postgres.PollConfig{Progress: progress}
				o, said, err := existingTable(t, table+";"+insert("a"), config)
				for followed := 0; err != nil || advisedSQL.MatchString(said); followed++ {
					if err != nil {
						said = err.Error()
					}
					statement := advisedSQL.FindStringSubmatch(said)
					if statement == nil || followed == 10 {
						t.Fatalf("after %d statements, relay says: %s", followed, said)
					}
					o.Exec(statement[1])
					said, err = o.trySetUp(config)
				}
			})
		}
	}
}
