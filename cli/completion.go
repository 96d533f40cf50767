package cli

import (
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/config"
)

// addCompletion goes by the words ROUTE, POINT, LEVEL and FILE in usage lines and flags'
// texts, so that a new command needs nothing of its own. It connects to nothing.
func (a *app) addCompletion(command *cobra.Command) {
	for _, child := range command.Commands() {
		a.addCompletion(child)
	}
	if command.ValidArgsFunction == nil && !command.HasSubCommands() {
		command.ValidArgsFunction = func(command *cobra.Command, given []string, prefix string) ([]string, cobra.ShellCompDirective) {
			var routes []string
			if wantsRoute(command.Use, len(given)) {
				routes, _ = a.names(command)
			}
			return offer(routes, prefix)
		}
	}
	command.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		kind, _ := pflag.UnquoteUsage(flag)
		if kind == "FILE" || kind == "" {
			return // The shell completes a file's name, and a switch has no value.
		}
		complete := func(command *cobra.Command, given []string, prefix string) ([]string, cobra.ShellCompDirective) {
			return offer(a.flagValues(command, flag.Name, kind, given), prefix)
		}
		_ = command.RegisterFlagCompletionFunc(flag.Name, complete) // It fails only for a flag that has a completion of its own.
	})
}

// wantsRoute reports whether a usage line has ROUTE as its argument of that index. A last ROUTE... repeats.
func wantsRoute(usage string, index int) bool {
	arguments := strings.Fields(usage)[1:]
	isFlag := func(word string) bool { return strings.HasPrefix(strings.TrimPrefix(word, "["), "-") }
	if flags := slices.IndexFunc(arguments, isFlag); flags >= 0 {
		arguments = arguments[:flags]
	}
	if last := len(arguments) - 1; last >= 0 && strings.Contains(arguments[last], "...") {
		index = min(index, last)
	}
	return index < len(arguments) && slices.Contains(strings.Split(strings.Trim(arguments[index], "[]."), "|"), "ROUTE")
}

func (a *app) flagValues(command *cobra.Command, name, kind string, given []string) (values []string) {
	switch {
	case kind == "LEVEL":
		return []string{"debug", "info", "warn", "error"}
	case kind == "POINT":
		return []string{"earliest", "latest"}
	case kind == "ROUTE":
		values, _ = a.names(command)
	case name == "into" && len(given) > 0:
		pipeline, _, _ := strings.Cut(given[0], "/")
		routes, targets := a.names(command)
		for _, sink := range append(routes, targets...) {
			if own, found := strings.CutPrefix(sink, pipeline+"/"); found {
				values = append(values, own)
			}
		}
	}
	return values
}

// offer keeps the words that begin with what has been typed.
func offer(words []string, prefix string) ([]string, cobra.ShellCompDirective) {
	return slices.DeleteFunc(words, func(word string) bool { return !strings.HasPrefix(word, prefix) }), cobra.ShellCompDirectiveNoFileComp
}

// names are the routes and targets of the config that the command line names so far.
func (a *app) names(command *cobra.Command) (routes, targets []string) {
	if a.usesShorthand(command) {
		// Completing parses the flags twice, which repeats each sink.
		configuration, _ := config.Shorthand(a.source, slices.Compact(slices.Sorted(slices.Values(a.sinks))), a.adapters)
		return admin.NewClient(configuration.Config, nil).RouteNames(), nil
	}
	// Reading a pipe would hang the shell.
	if info, err := os.Stat(a.configFile); err != nil || !info.Mode().IsRegular() {
		return nil, nil
	}
	data, _ := config.ReadFile(a.configFile)
	return config.Names(data)
}
