package cli

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

func TestHelpOffersOnlyWhatTheAdaptersAllow(t *testing.T) {
	source := func(name string) Adapter {
		return Source(name, func(struct{}) (relay.Source, error) { return nil, nil })
	}
	sink := func(name string) Adapter { return Sink(name, func(struct{}) (relay.Sink, error) { return nil, nil }) }
	for _, test := range []struct {
		adapters        []Adapter
		present, absent []string
	}{
		{[]Adapter{source("own"), sink("stdout")}, []string{"run  -c relay.yaml"}, []string{"--source", "--sink", "--write-config"}},
		{[]Adapter{source("postgres-poll"), sink("own")}, nil, []string{"--source", "--sink", "--write-config"}},
		{[]Adapter{source("postgres-poll"), sink("stdout")}, []string{"URL: stdout;", "--write-config"}, []string{"kafka", "SQS"}},
		{[]Adapter{source("postgres-poll"), sink("kafka")}, []string{"URL: kafka://host:port/topic;"}, []string{"stdout"}},
	} {
		var help strings.Builder
		for _, arguments := range [][]string{{"--help"}, {"init", "--help"}} {
			command := NewCommand(test.adapters...)
			command.SetOut(&help)
			command.SetArgs(arguments)
			testkit.Check(t, command.Execute())
		}
		check := NewCommand(test.adapters...)
		check.SetArgs([]string{"check", "-c", "absent.yaml"})
		err := check.Execute()
		if err == nil {
			t.Fatal("check passed without a config")
		}
		help.WriteString(err.Error())
		for _, text := range test.present {
			if !strings.Contains(help.String(), text) {
				t.Errorf("%q is missing from\n%s", text, &help)
			}
		}
		for _, text := range test.absent {
			if strings.Contains(help.String(), text) {
				t.Errorf("%q is in\n%s", text, &help)
			}
		}
	}
}

func TestLinksNoAdapterOrClientLibrary(t *testing.T) {
	linked := testkit.Must(exec.Command("go", "list", "-deps", ".").Output())(t)
	forbidden := regexp.MustCompile(`(?m)^.*(/relay/(source|sink)/|jackc|franz-go|aws-sdk|nats-io).*$`)
	if found := forbidden.FindAll(linked, -1); found != nil {
		t.Errorf("it links %s", found)
	}
}
