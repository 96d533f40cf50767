package cli

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/doctor"
	"github.com/relay/relay/internal/term"
)

// mostRoutesInFull is the size of the largest config for which doctor prints the checks that pass.
const mostRoutesInFull = 10

// findingGroup is one problem, and the subjects of one kind that have it.
type findingGroup struct {
	first doctor.Entry
	names []string
}

// doctorSummary leaves out the checks that pass, and prints each other finding once. Failures come first.
func doctorSummary(screen term.Screen, result doctor.Result) string {
	var rows [][]term.Cell
	groups := groupFindings(result.Findings)
	for _, level := range []relay.Level{relay.LevelFailure, relay.LevelWarning, relay.LevelSkipped} {
		for _, group := range groups {
			if group.first.Level == level {
				rows = append(rows, group.rows()...)
			}
		}
	}
	return screen.Table(append(rows, doctorTotal(result)))
}

func groupFindings(entries []doctor.Entry) (groups []*findingGroup) {
	byFinding := map[doctor.Entry]*findingGroup{}
	for _, entry := range entries {
		key := withoutName(entry)
		if byFinding[key] == nil {
			byFinding[key] = &findingGroup{first: entry}
			groups = append(groups, byFinding[key])
		}
		byFinding[key].names = append(byFinding[key].names, entry.Name)
	}
	return groups
}

// routeName matches "pipeline/sink" in a message, without the full stop that may follow it.
var routeName = regexp.MustCompile(`[\w.-]+/[\w.-]*[\w-]`)

// withoutName replaces the subject's name with ROUTE, so that the same finding is equal for all subjects.
func withoutName(entry doctor.Entry) doctor.Entry {
	own := entry.Name
	replace := func(name string) string {
		if name == own {
			return "ROUTE"
		}
		return name
	}
	entry.Name = ""
	entry.Message = routeName.ReplaceAllStringFunc(entry.Message, replace)
	entry.Fix = routeName.ReplaceAllStringFunc(entry.Fix, replace)
	return entry
}

func (g *findingGroup) rows() [][]term.Cell {
	entry := g.first
	heading := strings.TrimSpace(entry.Kind + " " + entry.Name)
	if names := slices.Compact(g.names); len(names) > 1 {
		entry = withoutName(entry)
		heading = fmt.Sprintf("%d %ss: %s", len(names), entry.Kind, strings.Join(names, ", "))
	}
	return slices.Concat([][]term.Cell{term.Cells(term.Heading, heading)}, findingRows(entry), [][]term.Cell{nil})
}
