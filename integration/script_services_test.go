package integration

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay/integration/testbed"
)

func (s *script) sql(arguments []string) { s.print(s.query(strings.Join(arguments, " "))) }

// query returns a line for each row, with | between its columns.
func (s *script) query(statements string) string {
	conn, err := pgconn.Connect(s.t.Context(), s.database.URL)
	s.Check(err)
	defer conn.Close(s.t.Context())
	results, err := conn.Exec(s.t.Context(), statements).ReadAll()
	s.Check(err)
	var lines strings.Builder
	for _, result := range results {
		for _, row := range result.Rows {
			fmt.Fprintf(&lines, "%s\n", bytes.Join(row, []byte("|")))
		}
	}
	return lines.String()
}

// insert commits events named like "a1", for their aggregate and version. The
// name is the event's type, and in hexadecimal the end of its id.
func (s *script) insert(names []string) {
	for _, name := range names {
		s.query(fmt.Sprintf(`INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload) VALUES ('%032x', 'flight', '%s', '%s', '{}')`, name, name[:1], name))
	}
}

func (s *script) topic(arguments []string) {
	broker, topic := testbed.SharedKafka(s.t), testbed.Name(s.t)
	// One partition, so that a script can rely on the order of all records.
	s.Check(broker.CreateTopic(topic, 1, arguments[1:]...))
	s.Setenv("KAFKA", broker.Address)
	s.Setenv(arguments[0], topic)
}

func (s *script) consume(arguments []string) { s.print(s.records(arguments[0])) }

// records returns a line for each: its event type, its id, and "replay" if it has that header.
func (s *script) records(topic string) string {
	messages, err := testbed.SharedKafka(s.t).Read(topic)
	s.Check(err)
	var lines strings.Builder
	for _, message := range messages {
		lines.WriteString(message.Headers["event_type"] + " " + message.Headers["id"])
		if message.Headers["replay"] != "" {
			lines.WriteString(" replay")
		}
		lines.WriteString("\n")
	}
	return lines.String()
}

func (s *script) queue(arguments []string) {
	suffix, known := map[string]string{"fifo": ".fifo", "standard": ""}[arguments[1]]
	if !known {
		s.Fatalf("a queue is fifo or standard")
	}
	emulator := testbed.SharedSQS(s.t)
	url, err := emulator.CreateQueue(testbed.Name(s.t) + suffix)
	s.Check(err)
	s.Setenv("SQS", emulator.Endpoint)
	s.Setenv(arguments[0], url)
}
