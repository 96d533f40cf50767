// Package released opens the files of testdata/released, which record what releases have promised.
package released

import (
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/relay/relay"
)

// Path takes a name within testdata/released. It looks for that folder above the test's own.
func Path(name string) string {
	for dir := startDir; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		folder := filepath.Join(dir, "testdata", "released")
		if _, err := os.Stat(folder); err == nil {
			return filepath.Join(folder, name)
		}
	}
	panic("testdata/released is not above " + startDir)
}

// startDir is read before any test changes the working directory.
var startDir, _ = os.Getwd()

// Read returns a file's text.
func Read(t testing.TB, name string) string {
	t.Helper()
	text, err := os.ReadFile(Path(name))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// Expect compares text with a file's, and reports the first line that differs.
func Expect(t testing.TB, name, text string) {
	t.Helper()
	const end = "(the end)"
	promised := append(strings.Split(Read(t, name), "\n"), end)
	present := append(strings.Split(text, "\n"), end)
	for i := range min(len(promised), len(present)) {
		if promised[i] != present[i] {
			t.Errorf("%s:%d has\n%s\nbut the line is now\n%s", name, i+1, promised[i], present[i])
			return
		}
	}
}

// ExpectWholePositions checks that each stored position of a kind is the same after it is read and written again.
func ExpectWholePositions(t testing.TB, kind string, reopen func(relay.Position) (relay.Position, error)) {
	t.Helper()
	found := 0
	for line := range strings.Lines(Read(t, "v1/positions.jsonl")) {
		if !strings.Contains(line, `"kind":"`+kind+`"`) {
			continue
		}
		found++
		again, err := reopen(relay.Position(line))
		if err != nil || !reflect.DeepEqual(decode(t, line), decode(t, string(again))) {
			t.Errorf("%scame back as\n%s: %v", line, again, err)
		}
	}
	if found == 0 {
		t.Errorf("no position of the kind %s is on record", kind)
	}
}

func decode(t testing.TB, text string) (value any) {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		t.Errorf("%q: %v", text, err)
	}
	return value
}
