package outbox

import "fmt"

// AddIndexAdvice takes what follows the table's name in a CREATE INDEX. Postgres cannot index a partitioned table concurrently.
func (t Table) AddIndexAdvice(definition string) string {
	if t.hasPartitions {
		return fmt.Sprintf("at a time when writes can wait for the index to be built, run CREATE INDEX ON %s %s", t.Name, definition)
	}
	return fmt.Sprintf("run CREATE INDEX CONCURRENTLY ON %s %s", t.Name, definition)
}

// AddSeqAdvice says how to give the table a true order. A partitioned table can have no unique index on
// that column alone, and before Postgres 17 it cannot gain an identity column.
func (t Table) AddSeqAdvice() string {
	const when = "at a time when the application can wait for the table to be rewritten"
	if t.hasPartitions {
		return fmt.Sprintf("%[1]s, run ALTER TABLE %[2]s ADD seq bigserial; CREATE INDEX ON %[2]s (seq), and in the same transaction grant each writer USAGE on the new sequence", when, t.Name)
	}
	return fmt.Sprintf("%s, run ALTER TABLE %s ADD seq bigint GENERATED ALWAYS AS IDENTITY UNIQUE", when, t.Name)
}
