package sourcetest

import (
	"fmt"
	"testing"
)

// ruleTest is a test of one rule of the contract. Each of its failures names that rule.
type ruleTest struct {
	testing.TB
	rule string
}

func (t ruleTest) Fatalf(format string, arguments ...any) {
	t.Helper()
	t.TB.Fatalf("\n rule: %s\nfound: %s", t.rule, fmt.Sprintf(format, arguments...))
}

func (t ruleTest) Fatal(arguments ...any) {
	t.Helper()
	t.Fatalf("%s", fmt.Sprint(arguments...))
}

// under returns the same test for another rule.
func (t ruleTest) under(rule string) ruleTest { return ruleTest{TB: t.TB, rule: rule} }

// succeeded fails the test if a call returned an error.
func (t ruleTest) succeeded(call string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s failed: %v", call, err)
	}
}
