package server

import (
	"strings"
	"testing"
)

func FuzzStandbyNames(f *testing.F) {
	f.Add("relay", "other")
	f.Add(`a "b", (c)`, "*")
	f.Add(`"`, "other")
	f.Fuzz(func(t *testing.T, application, other string) {
		quote := func(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }
		info := Info{application: application, synchronousNames: "FIRST 1 (" + quote(other) + ", " + quote(application) + ")"}
		if !info.takesRelayForAStandby() {
			t.Errorf("%q is not found in %s", application, info.synchronousNames)
		}
	})
}
