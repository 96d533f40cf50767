package identity

import "fmt"

// RenameAdvice names the stored routes that nobody runs, and that a new route may have been meant to continue.
// A lease of the given holder does not count, since that process has just dropped the route from its config.
func RenameAdvice(name string, beside []Stored, holder string) (advice []string) {
	for _, other := range beside {
		if other.Holder == "" || other.Holder == holder {
			advice = append(advice, fmt.Sprintf("%[1]s is a new route, beside the stored route %[2]s, which this config does not have and no instance runs; "+
				"if %[1]s is meant to continue from where %[2]s stopped, stop any instance that runs %[1]s and run `relay route rename %[2]s %[1]s`", name, other.Name))
		}
	}
	return advice
}
