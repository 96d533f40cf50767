package identity

import (
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay"
)

// naming reads "a:T1" as the sink a, sending to the topic T1. The topic "out" is stdout, and "?" is not known.
func naming(text string) Naming {
	name, topic, _ := strings.Cut(text, ":")
	route := Naming{Name: "p/" + name}
	if topic != "?" {
		route.Fingerprint = Fingerprint{Source: "postgres-poll", Sink: "kafka", Reads: "outbox", Destination: topic}
	}
	if topic == "out" {
		route.Sink = "stdout"
	}
	return route
}

// stored reads "a:T1>b:T2" as a route that ran as the first, and then as the second. A last "!" stands for `relay route rename`.
func stored(text string) Stored {
	text, renamed := strings.CutSuffix(text, "!")
	steps := strings.Split(text, ">")
	record := Record{Naming: naming(steps[0])}
	key := record.Name
	for _, step := range steps[1:] {
		record = record.As(naming(step))
	}
	record.Renamed = renamed
	return Read([]relay.RouteEntry{{Key: key, Identity: record.Encode(), Generation: 1}})[0]
}

func TestMatchAll(t *testing.T) {
	for _, c := range []struct{ name, stored, config, keys string }{
		{"nothing changes", "a:T1 b:T2", "b:T2 a:T1", "b a"},
		{"a rename", "a:T1", "b:T1", "a"},
		{"a rollback", "a:T1>b:T1", "a:T1", "a"},
		{"a rollback past a later change", "a:T1>b:T1>b:T2", "a:T1", "a"},
		{"another destination", "a:T1", "a:T2", "a"},
		{"a rename with another destination", "a:T1", "b:T2", "b"},
		{"a copy of a sink", "a:T1", "b:T1 a:T1", "b a"},
		{"two copies in place of one", "a:T1", "b:T1 c:T1", "a c"},
		{"two stored routes that are alike", "a:T1 b:T1", "c:T1", "c"},
		{"stdout", "a:out", "b:out", "b"},
		{"a route with no fingerprint", "a:?", "a:T1 b:T1", "a b"},
		{"a swap", "a:T1 b:T2", "a:T2 b:T1", "b a"},
		{"a swap that one route has recorded", "a:T1>b:T1 b:T2", "a:T2 b:T1", "b a"},
		{"a chain", "a:T1 b:T2", "b:T1 c:T2", "a b"},
		{"an old name used again", "a:T1>b:T1", "a:T2 b:T1", "a~2 a"},
		{"an old name in another process's config", "a:T1>b:T1", "a:T2", "a~2"},
		{"a move to the destination of an abandoned route", "a:T1 z:T2", "a:T2", "a"},
		{"the command, with another destination", "a:T1>b:T1!", "a:T1 b:T2", "a~2 a"},
		{"the command, before the config is edited", "a:?>b:?!", "a:T1", "a"},
	} {
		var all []Stored
		for text := range strings.FieldsSeq(c.stored) {
			all = append(all, stored(text))
		}
		var routes []Naming
		for text := range strings.FieldsSeq(c.config) {
			routes = append(routes, naming(text))
		}
		var keys []string
		for _, match := range MatchAll(routes, nil, all) {
			keys = append(keys, strings.TrimPrefix(match.Key, "p/"))
		}
		if !slices.Equal(keys, strings.Fields(c.keys)) {
			t.Errorf("%s: the keys are %v, want %s", c.name, keys, c.keys)
		}
	}
}

func TestReusedNameFindsItsStateBeforeItsNoteIsWritten(t *testing.T) {
	all := append(Read([]relay.RouteEntry{{Key: "p/a~2"}}), stored("a:T1>b:T1"))
	if key := MatchAll([]Naming{naming("a:T2"), naming("b:T1")}, nil, all)[0].Key; key != "p/a~2" {
		t.Errorf("the key is %s", key)
	}
}

func TestRouteOfAnotherPipelineIsNotTaken(t *testing.T) {
	if match := MatchAll([]Naming{naming("b:T1")}, []string{"p/a"}, []Stored{stored("a:T1")})[0]; match.Stored != nil || match.Beside != nil {
		t.Errorf("%+v", match)
	}
}

func TestOnlyARouteThatWasNewBesideAnotherNamesIt(t *testing.T) {
	old, established, newcomer := stored("a:T1"), stored("b:T2"), stored("c:T3")
	newcomer.Beside = []string{old.Key}
	matches := MatchAll([]Naming{naming("b:T2"), naming("c:T3"), naming("d:T4")}, nil, []Stored{old, established, newcomer})
	for i, want := range []int{0, 1, 1} {
		if got := RenameAdvice("p/x", matches[i].Beside, ""); len(got) != want {
			t.Errorf("route %d: %q", i, got)
		}
	}
	old.Holder = "another instance"
	if got := RenameAdvice("p/x", []Stored{old}, "this one"); got != nil {
		t.Errorf("a route that is running was named: %q", got)
	}
}

func TestLoginDecidesARename(t *testing.T) {
	with := func(text, token string) Naming {
		route := naming(text)
		route.Login = LoginCheck(route.Destination, nil, []string{token})
		return route
	}
	const long, other = "k3Jx9QmZ7pLw2VtB8nRc", "Yh5Ds1GfA6uEo4XiN0qT"
	for _, c := range []struct {
		before, after Naming
		key           string
	}{
		{with("a:T", long), with("b:T", long), "p/a"},
		{with("a:T", long), with("a:T", other), "p/a"},
		{with("a:T", long), with("b:T", other), "p/b"},
		{with("a:T", "short"), with("a:T", "brief"), "p/a"},
		{with("a:T", "short"), with("b:T", "short"), "p/a"},
	} {
		all := []Stored{{relay.RouteEntry{Key: "p/a", Generation: 1}, Record{Naming: c.before}}}
		if key := MatchAll([]Naming{c.after}, nil, all)[0].Key; key != c.key {
			t.Errorf("%+v to %+v: the key is %s", c.before, c.after, key)
		}
	}
}
