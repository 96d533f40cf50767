package testbed

import "testing"

// Set changes a package's variable until the test ends. The test must not be parallel.
func Set[Value any](t testing.TB, variable *Value, value Value) {
	earlier := *variable
	*variable = value
	t.Cleanup(func() { *variable = earlier })
}
