package config_test

import (
	"fmt"
	"log/slog"
	"net/netip"
	"net/url"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/testkit"
)

// parseOutside reads a sink whose keys are a struct of the test's own.
func parseOutside[Keys any](keys string) (route.Config, error) {
	accept := func(Keys) (relay.Sink, error) { return nil, nil }
	adapters := config.Adapters{Sources: adapters.Sources, Sinks: config.NewAdapters(recorded("mine", accept)).Sinks}
	text := "pipelines: {p: {source: {type: postgres-poll, url: 'host=db'}, sinks: {s: {type: mine, " + keys + "}}}}"
	parsed, err := config.Parse("f", []byte(text), adapters, func(name string) (string, bool) { return "8", name == "N" })
	if err != nil {
		return route.Config{}, err
	}
	return parsed.Routes()[0], nil
}

type (
	host struct {
		Name string `yaml:"name"`
		Port uint16 `yaml:"port"`
	}
	mode      string
	everyKind struct {
		Ratio     float64          `yaml:"ratio,omitempty"`
		Offset    *int             `yaml:"offset"`
		Linger    *time.Duration   `yaml:"linger"`
		Note      *string          `yaml:"note"`
		Big       int64            `yaml:"big"`
		Frame     uint16           `yaml:"frame" unit:"bytes"`
		Codes     []int            `yaml:"codes"`
		Modes     []mode           `yaml:"modes"`
		Waits     []time.Duration  `yaml:"waits"`
		Hosts     []host           `yaml:"hosts"`
		ByName    map[mode]*host   `yaml:"by_name"`
		Weights   map[string]int   `yaml:"weights"`
		Arguments map[string]any   `yaml:"arguments"`
		Salt      []byte           `yaml:"salt"`
		Level     slog.Level       `yaml:"level"`
		Address   netip.Addr       `yaml:"address"`
		Dial      func() chan bool `yaml:"-"`
	}
)

func TestEveryKindOfFieldIsRead(t *testing.T) {
	got := testkit.Must(parseOutside[everyKind](`ratio: -0.5, offset: 0, linger: 0s, note: a, big: 9007199254740993, frame: 4KiB,
		codes: [429, "500,${N}"], modes: a, waits: [1s, 1d], hosts: [{name: a, port: 80}, {name: b}], by_name: {x: {port: ${N}}},
		weights: {a: 2}, arguments: {ttl: 0, lazy: true, text: ${N}, list: [1.5, "a,b"], none: ~}, salt: abc, level: warn, address: "::1"`))(t)
	want := everyKind{
		Ratio: -0.5, Offset: new(0), Linger: new(time.Duration(0)), Note: new("a"), Big: 9007199254740993, Frame: 4096,
		Codes: []int{429, 500, 8}, Modes: []mode{"a"}, Waits: []time.Duration{time.Second, 24 * time.Hour},
		Hosts: []host{{"a", 80}, {"b", 0}}, ByName: map[mode]*host{"x": {Port: 8}}, Weights: map[string]int{"a": 2},
		Arguments: map[string]any{"ttl": 0, "lazy": true, "text": "8", "list": []any{1.5, "a,b"}, "none": nil},
		Salt:      []byte("abc"), Level: slog.LevelWarn, Address: netip.IPv6Loopback(),
	}
	if keys := got.Sink.(sinkKeys[everyKind]).keys; !reflect.DeepEqual(keys, want) {
		t.Errorf("got  %+v\nwant %+v", keys, want)
	}
}

func TestEveryKindOfFieldHasItsError(t *testing.T) {
	for keys, want := range map[string]string{
		"ratio: half":                     `s.ratio: "half" is not a number`,
		"ratio: .inf":                     "is not a number",
		"offset: 1.5":                     "not a whole number from -2147483648 to 2147483647",
		"big: 0":                          "not a whole number from 1 to 9223372036854775807",
		"frame: 1MiB":                     "too large; use at most 65535 bytes",
		"frame: '1,5KiB'":                 "not a size",
		"codes: [1, x]":                   `s.codes: "x" is not a whole number`,
		"codes: [[1]]":                    "expected a single value",
		"hosts: [{name: a}, {prot: 1}]":   `s.hosts.1: unknown key "prot"; did you mean "port"?`,
		"hosts: [{port: 65536}]":          `s.hosts.0.port: "65536" is not a whole number from 1 to 65535`,
		"hosts: [a]":                      "expected keys and values",
		"weights: [a]":                    "expected keys and values",
		"arguments: {a: ${UNSET}}":        "UNSET is not set",
		"arguments: &a {again: [*a, *a]}": "aliases expand too far",
		"level: loud":                     `"loud" is not usable`,
	} {
		_, err := parseOutside[everyKind](keys)
		checkFaults(t, err, want)
	}
}

func TestAnyChangeOfAKeyRestartsTheRoute(t *testing.T) {
	seen := map[string]string{}
	for _, keys := range []string{
		"", "ratio: 1", "offset: 0", "offset: 1", "codes: [1, 2]", "codes: [12]", "hosts: [{name: a}]", "hosts: [{name: b}]", "by_name: {a: true}",
		"arguments: {a: 1}", "arguments: {a: '1'}", "arguments: {a: 0}", "arguments: {a: ~}", "salt: a", "address: '::1'", "address: '::2'",
	} {
		first := testkit.Must(parseOutside[everyKind](keys))(t).Fingerprint
		again := testkit.Must(parseOutside[everyKind](keys))(t).Fingerprint
		if other, repeated := seen[first]; repeated || first != again {
			t.Errorf("{%s} has the fingerprint of {%s}, or another one each time", keys, other)
		}
		seen[first] = keys
	}
}

type (
	oneKey[T any] struct {
		Value T `yaml:"value"`
	}
	tree struct {
		Children []tree `yaml:"children"`
	}
	ownTimeout struct {
		Timeout time.Duration `yaml:"timeout"`
	}
	hiddenKey struct {
		name string `yaml:"name"` //nolint:unused // The decoder must refuse it.
	}
	misspeltRole struct {
		Queue string `yaml:"queue" relay:"target"`
	}
)

func TestAStructThatCannotBeReadIsRefused(t *testing.T) {
	for want, parse := range map[string]func(string) (route.Config, error){
		"*config_test.host is not a struct":           parseOutside[*host],
		"field Value: relay cannot read a chan int":   parseOutside[oneKey[chan int]],
		"relay cannot read a map[int]string":          parseOutside[oneKey[map[int]string]],
		"relay cannot read a [2]int":                  parseOutside[oneKey[[2]int]],
		"relay cannot read a *[]string":               parseOutside[oneKey[*[]string]],
		"relay cannot read a fmt.Stringer":            parseOutside[oneKey[fmt.Stringer]],
		"relay cannot read a *url.URL":                parseOutside[oneKey[*url.URL]],
		"config_test.tree contains itself":            parseOutside[tree],
		`another field has the key "timeout" already`: parseOutside[ownTimeout],
		"is not exported":                             parseOutside[hiddenKey],
		`its relay tag has the unknown word "target"`: parseOutside[misspeltRole],
	} {
		_, err := parse("value: 1")
		checkFaults(t, err, want)
	}
}

type (
	undeclared struct {
		URL        string            `yaml:"url"`
		Database   int               `yaml:"database"`
		RoutingKey string            `yaml:"routing_key"`
		Password   string            `yaml:"password"`
		APIKey     string            `yaml:"api_key"`
		Code       string            `yaml:"unlock" relay:"secret"`
		Headers    map[string]string `yaml:"headers"`
		Hosts      []host            `yaml:"hosts"`
		Linger     time.Duration     `yaml:"linger"`
	}
	declared struct {
		Server struct {
			Host     string `yaml:"host" relay:"server"`
			Password string `yaml:"password"`
		} `yaml:"server"`
		Queue string `yaml:"queue" relay:"destination,label"`
		Batch int    `yaml:"batch"`
	}
)

func TestAnOutsideSinksFingerprintFollowsItsDestinationAndHoldsNoSecret(t *testing.T) {
	const destination, login, none = "another destination", "another login", ""
	const first, second = "k3Jx9QmZ7pLw2VtB8nRc", "Yh5Ds1GfA6uEo4XiN0qT"
	for _, c := range []struct {
		parse               func(string) (route.Config, error)
		keys, a, b, differs string
	}{
		{parseOutside[undeclared], "url: 'amqp://%/v'", "a", "b", destination},
		{parseOutside[undeclared], "database: %", "1", "2", destination},
		{parseOutside[undeclared], "routing_key: %", "a", "b", destination},
		{parseOutside[undeclared], "hosts: [{name: %}]", "a", "b", destination},
		{parseOutside[undeclared], "headers: {Tenant: %}", "a", "b", destination},
		{parseOutside[undeclared], "url: 'host=% password=x'", "a", "b", destination},
		{parseOutside[undeclared], "api_key: %", first, second, login},
		{parseOutside[undeclared], "headers: {Authorization: Bearer %}", first, second, login},
		{parseOutside[undeclared], "url: 'amqp://%:pw@a/v'", "ann", "bob", login},
		{parseOutside[undeclared], "api_key: %", "short", "other", none},
		{parseOutside[undeclared], "password: %", first, second, none},
		{parseOutside[undeclared], "unlock: %", "1234", "4321", none},
		{parseOutside[undeclared], "url: 'amqp://ann:%@a/v'", first, second, none},
		{parseOutside[undeclared], "url: 'ann:%@tcp(a)/v'", first, second, none},
		{parseOutside[undeclared], "url: 'Host=a;Password=%'", first, second, none},
		{parseOutside[undeclared], "linger: %", "1s", "2s", none},
		{parseOutside[declared], "queue: %", "a", "b", destination},
		{parseOutside[declared], "server: {host: %}", "a", "b", destination},
		{parseOutside[declared], "server: {host: a, password: %}", first, second, none},
		{parseOutside[declared], "batch: %", "1", "2", none},
	} {
		a := testkit.Must(c.parse(strings.ReplaceAll(c.keys, "%", c.a)))(t).Identity
		b := testkit.Must(c.parse(strings.ReplaceAll(c.keys, "%", c.b)))(t).Identity
		if got := a.Difference(b); got != c.differs {
			t.Errorf("{%s}: the difference is %q, want %q", c.keys, got, c.differs)
		}
	}
}

func TestAFilesContentIsNoPartOfAnUndeclaredDestination(t *testing.T) {
	t.Chdir(t.TempDir())
	var fingerprints []any
	for _, content := range []string{"one", "two"} {
		testkit.Check(t, os.WriteFile("secret", []byte(content), 0o600))
		fingerprints = append(fingerprints, testkit.Must(parseOutside[undeclared]("url: ${file:secret}"))(t).Identity)
	}
	if !reflect.DeepEqual(fingerprints[0], fingerprints[1]) {
		t.Error(fingerprints)
	}
}
