package cli

import (
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// --source and --sink stand in for a config, but only for a few built-in adapters. A binary offers the forms whose adapters it has.

// shorthandSinks lists the forms of --sink that this binary can use. It lists none if --source cannot be used.
func (a *app) shorthandSinks() []string {
	if !a.hasSource("postgres-poll") {
		return nil
	}
	var forms []string
	for _, sink := range []struct{ adapter, form string }{
		{"stdout", "stdout"}, {"kafka", "kafka://host:port/topic"}, {"sqs", "an SQS queue's"},
	} {
		if a.hasSink(sink.adapter) {
			forms = append(forms, sink.form)
		}
	}
	return forms
}

func (a *app) hasSource(name string) bool {
	_, found := a.adapters.Sources[name]
	return found
}

func (a *app) hasSink(name string) bool {
	_, found := a.adapters.Sinks[name]
	return found
}

// hasStarter reports whether the binary can run the config that `init --write-config` writes by default.
func (a *app) hasStarter() bool { return a.hasSource("postgres-poll") && a.hasSink("stdout") }

// missingConfigFix lists the ways in which this binary can get a config.
func (a *app) missingConfigFix() string {
	fix := "name the config with -c FILE"
	if a.hasStarter() {
		fix += ", start one with `relay init --write-config`"
	}
	if len(a.shorthandSinks()) > 0 {
		fix += ", or give --source URL and --sink URL"
	}
	return fix
}

func (a *app) addShorthandFlags(flags *pflag.FlagSet) {
	forms := a.shorthandSinks()
	if len(forms) == 0 {
		return
	}
	choices := forms[0]
	if last := len(forms) - 1; last > 0 {
		choices = strings.Join(forms[:last], ", ") + " or " + forms[last]
	}
	flags.StringVar(&a.source, "source", "", "instead of a config, poll the outbox at this Postgres `URL`")
	flags.StringArrayVar(&a.sinks, "sink", nil, "with --source, send to `URL`: "+choices+"; may be repeated")
}

func (a *app) shorthandExamples() (examples string) {
	if a.hasStarter() {
		examples += "  relay init --source postgres://localhost/app --sink stdout\n"
	}
	if a.hasSource("postgres-poll") && a.hasSink("kafka") {
		examples += "  relay run  --source postgres://localhost/app --sink kafka://localhost:9092/events\n"
	}
	return examples
}

func (a *app) usesShorthand(command *cobra.Command) bool {
	return command.Flags().Changed("source") || command.Flags().Changed("sink")
}
