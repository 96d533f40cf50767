package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/testkit"
)

// Fingerprints are stored with checkpoints, so a change to an adapter's tags, or to the order of its tagged fields, must not alter them.
// The file has three lines for each route: the source's keys, the sink's keys, and the labels and fingerprint.
func TestEveryAdapterKeepsItsStoredFingerprint(t *testing.T) {
	recorded := strings.TrimSpace(string(testkit.Must(os.ReadFile("testdata/fingerprints.txt"))(t)))
	for entry := range strings.SplitSeq(recorded, "\n\n") {
		lines := strings.Split(entry, "\n")
		text := fmt.Appendf(nil, "pipelines: {p: {source: {%s}, sinks: {s: {%s}}}}", lines[0], lines[1])
		parsed := testkit.Must(config.Parse("relay.yaml", text, adapters, func(string) (string, bool) { return "", false }))(t)
		pipeline := parsed.Pipelines[0]
		got := fmt.Sprintf("%v %v %s", pipeline.From, pipeline.To[0], identity.NewRecord(pipeline.Routes[0].Naming(), nil).Encode())
		if got != lines[2] {
			t.Errorf("{%s} to {%s}:\n got %s\nwant %s", lines[0], lines[1], got, lines[2])
		}
	}
}
