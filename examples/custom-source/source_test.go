package main

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/source/sourcetest"
)

func TestConformance(t *testing.T) {
	sourcetest.Run(t, func(t *testing.T) sourcetest.Fixture {
		path := filepath.Join(t.TempDir(), "events.jsonl")
		file, err := os.OpenFile(path, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { file.Close() })
		var stores sourcetest.MemoryStores
		return sourcetest.Fixture{
			NewSource: func() (relay.Source, error) { return &Source{path: path, store: stores.Store}, nil },
			Commit: func(_ context.Context, events []relay.Event) error {
				for _, event := range events {
					line := entry{
						ID: event.ID, AggregateType: event.AggregateType, AggregateID: event.AggregateID,
						EventType: event.Type, CreatedAt: time.Now(), Payload: event.Payload,
					}
					if err := json.NewEncoder(file).Encode(line); err != nil {
						return err
					}
				}
				return nil
			},
			Discard: func(context.Context) error { return file.Truncate(0) },
		}
	})
}

func TestBadLineIsAStubAndAPartialLineWaits(t *testing.T) {
	source := &Source{path: filepath.Join(t.TempDir(), "events.jsonl")}
	if err := os.WriteFile(source.path, []byte("not JSON\n{\"id\": "), 0o600); err != nil {
		t.Fatal(err)
	}
	start, _ := source.Start(t.Context(), "route", relay.Earliest)
	reader, err := source.Open(t.Context(), relay.ReadOptions{From: start, BatchBytes: 1 << 20})
	if err != nil {
		t.Fatal(err)
	}
	batch, err := reader.Next(t.Context())
	if err != nil || len(batch.Events) != 1 || batch.Events[0].Fault == nil || !batch.Events[0].Parkable() {
		t.Fatalf("got %+v, %v; want one stub that can be parked", batch, err)
	}
	if end, err := source.End(t.Context()); err != nil || end != batch.Position {
		t.Errorf("End returned %s, %v; want %s", end, err, batch.Position)
	}
}

func TestManualQuotesThisExample(t *testing.T) {
	read := func(paths ...string) (text string) {
		for _, path := range paths {
			data, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			text += strings.ReplaceAll(string(data), "\t", "")
		}
		return text
	}
	code := read("main.go", "source.go", "reader.go")
	for _, block := range strings.Split(read("../../docs/guides/writing-a-source.md"), "```go\n")[1:] {
		if quoted, _, _ := strings.Cut(block, "```"); !strings.Contains(code, quoted) {
			t.Errorf("the example no longer has:\n%s", quoted)
		}
	}
}
