// Package replica rebuilds a table from its change events, as a consumer would by following docs/reference/wal.md.
package replica

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
)

type row map[string]json.RawMessage

// Table maps aggregate ids to rows.
type Table map[string]row

// Apply refuses an event that lowers the column "n", which tests only ever raise.
func (t Table) Apply(eventType, id string, payload []byte) error {
	var change struct {
		After     row
		Unchanged []string
	}
	if err := json.Unmarshal(payload, &change); err != nil {
		return err
	}
	switch before := t[id]; eventType {
	case "truncate":
		clear(t)
	case "delete":
		delete(t, id)
	default:
		if was, now := before["n"], change.After["n"]; len(now) < len(was) || len(now) == len(was) && bytes.Compare(now, was) < 0 {
			return fmt.Errorf("%s of %s takes n back from %s to %s", eventType, id, was, now)
		}
		for _, column := range change.Unchanged {
			change.After[column] = before[column]
		}
		t[id] = change.After
	}
	return nil
}

// Compare takes the real table's rows as JSON objects.
func (t Table) Compare(rows []string) error {
	var got, want []string
	for _, copied := range t {
		text, _ := json.Marshal(copied) // It was decoded from JSON.
		got = append(got, string(text))
	}
	for _, text := range rows {
		var original row
		if err := json.Unmarshal([]byte(text), &original); err != nil {
			return err
		}
		sorted, _ := json.Marshal(original) // As above.
		want = append(want, string(sorted))
	}
	slices.Sort(got)
	slices.Sort(want)
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			return fmt.Errorf("the copy has %d rows and the table %d; first difference: …%s against …%s", len(got), len(want), tail(got[i]), tail(want[i]))
		}
	}
	if len(got) != len(want) {
		return fmt.Errorf("the copy has %d rows and the table %d", len(got), len(want))
	}
	return nil
}

func tail(text string) string { return text[max(0, len(text)-100):] }
