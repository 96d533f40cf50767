package reference

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func commandsPage(root *cobra.Command) (string, error) {
	root.InitDefaultCompletionCmd()
	p := newPage("Commands", "the commands' help texts")
	p.describe(root)
	var index [][]string
	commands := leaves(root)
	for _, command := range commands {
		path := command.CommandPath()
		index = append(index, []string{fmt.Sprintf("[`%s`](#%s)", path, strings.ReplaceAll(path, " ", "-")), prose(sentence(command.Short))})
	}
	p.table([]string{"Command", "Does"}, index)
	p.block("## Flags of every command")
	p.flags(root)
	for _, command := range commands {
		p.block("## %s", command.CommandPath())
		usage := command.Parent().CommandPath() + " " + command.Use
		if command.HasSubCommands() {
			var choices []string
			for _, child := range command.Commands() {
				choices = append(choices, child.Name())
			}
			usage, command.Long = usage+" "+strings.Join(choices, "|"), ""
		}
		p.block("```\n%s\n```", usage)
		p.describe(command)
		p.flags(command)
	}
	return p.result()
}

// leaves are the commands that do something. Cobra's own for each shell count as one.
func leaves(parent *cobra.Command) (found []*cobra.Command) {
	for _, command := range parent.Commands() {
		switch {
		case !command.IsAvailableCommand():
		case command.HasSubCommands() && command.Name() != "completion":
			found = append(found, leaves(command)...)
		default:
			found = append(found, command)
		}
	}
	return found
}

func (p *page) describe(command *cobra.Command) {
	if command.Short == "" {
		p.faults = append(p.faults, fmt.Errorf("command %q has no Short", command.CommandPath()))
	}
	for paragraph := range strings.SplitSeq(cmp.Or(command.Long, sentence(command.Short)), "\n\n") {
		if strings.HasPrefix(paragraph, "  ") || strings.Contains(paragraph, "\n  ") {
			p.block("```\n%s\n```", paragraph)
		} else {
			p.block("%s", prose(paragraph))
		}
	}
	if command.Example != "" {
		p.block("```sh\n%s\n```", strings.TrimSpace(strings.ReplaceAll(command.Example, "\n  ", "\n")))
	}
}

func (p *page) flags(command *cobra.Command) {
	var rows [][]string
	command.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		value, usage := pflag.UnquoteUsage(flag)
		name, initial := strings.TrimSpace("--"+flag.Name+" "+strings.ToUpper(value)), ""
		if flag.Shorthand != "" {
			name = "-" + flag.Shorthand + ", " + name
		}
		if !slices.Contains([]string{"", "false", "0", "0s", "[]"}, flag.DefValue) {
			initial = code(flag.DefValue)
		}
		if usage == "" {
			p.faults = append(p.faults, fmt.Errorf("flag --%s of %q has no description", flag.Name, command.CommandPath()))
		}
		if !flag.Hidden {
			rows = append(rows, []string{code(name), initial, prose(sentence(usage))})
		}
	})
	p.table([]string{"Flag", "Default", "Meaning"}, rows)
}
