package reference

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func expectAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

func TestWhatLacksADescriptionIsAFault(t *testing.T) {
	const path = module + "/integration/reference/testdata/undescribed"
	sample, err := load(path)
	if err != nil {
		t.Fatal(err)
	}
	k := newKeyReader(sample)
	expectAll(t, fmt.Sprintf("%q", k.rows(sample[path].Types.Scope().Lookup("keys").Type(), "")),
		"[\"`wait`\" \"duration\" \"`5s`\" \"How long `idle` may last, within `max_size`.\"]",
		"[\"`box.name`\" \"text\" \"required\" \"Explained in [x.md#y](../x.md#y).\"]")
	expectAll(t, fmt.Sprint(errors.Join(k.finish()...)), "undescribed.go:18: key max_size has no description", "Lost is a key of no section")

	text, err := metricsPage(sample)
	expectAll(t, text, "| `relay_helped` | gauge | `kind`, `fixed` | Some help. |", "| `relay_lazy_total` | counter |")
	expectAll(t, fmt.Sprint(err), "metric relay_lazy_total has no description", "must be constants")

	root, mute := &cobra.Command{Use: "relay", Short: "Relay"}, &cobra.Command{Use: "mute", Run: func(*cobra.Command, []string) {}}
	mute.Flags().Bool("odd", false, "")
	root.AddCommand(mute)
	_, err = commandsPage(root)
	expectAll(t, fmt.Sprint(err), `"relay mute" has no Short`, "flag --odd")
}

func TestOnlyGoNamesThatAPageShowsArePinned(t *testing.T) {
	names, err := goNames([]string{"Set `Lock` on a `pgoutbox.Writer`. MessagePrefix and pginbox.Inbox are not in code.", "`Table`"})
	want := []string{"go relay/outbox/pgoutbox: field Writer.Lock bool", "go relay/outbox/pgoutbox: type Writer struct"}
	if err != nil || !slices.Equal(names, want) {
		t.Errorf("got %q, %v", names, err)
	}
}
