package postgres_test

import (
	"errors"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres"
)

func TestWALConfigNamesTheKeyAtFault(t *testing.T) {
	for key, config := range map[string]postgres.WALConfig{
		"capture":         {Capture: "rows"},
		"tables":          {Capture: "changes"},
		"table":           {Capture: "changes", Tables: []string{"a"}, Table: "b"},
		"retention":       {Capture: "messages", Retention: time.Hour},
		"prefix":          {Capture: "messages", Prefix: "relay.marker"},
		"exclude_columns": {Capture: "changes", Tables: []string{"s.a"}, ExcludeColumns: []string{"a.secret"}},
		"include_columns": {IncludeColumns: []string{"outbox.id"}},

		"columns.processed_at": {Columns: postgres.Columns{ProcessedAt: "sent_at"}},
	} {
		config.URL = "postgres://127.0.0.1:1/none"
		_, err := postgres.NewWAL(config)
		if complaint, ok := errors.AsType[*relay.ConfigError](err); !ok || complaint.Key != key {
			t.Errorf("%s: %v", key, err)
		}
	}
}
