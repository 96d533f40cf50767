// Package config reads relay's YAML file, strictly, and builds its sources and sinks.
// Nothing here connects to anything.
package config

import (
	"cmp"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/state"
)

// DefaultListen is where metrics and health are served unless "listen" says otherwise.
const DefaultListen = "127.0.0.1:9642"

// ListenOff is the value of "listen" that serves nothing.
const ListenOff = "off"

// Config is a checked configuration.
type Config struct {
	// Listen is empty if the file does not set it.
	Listen string
	// Text is the content of the file that Load read.
	Text []byte
	// Origin makes the config again when its file or one of its secrets changes. Parse sets it even with an error.
	Origin Origin
	// InFlight caps the calls of all routes together.
	InFlight  int
	Pipelines []Pipeline
}

// Pipeline is a source and a route for each of its sinks.
type Pipeline struct {
	Name    string
	Source  Source
	Routes  []route.Config
	Targets []*route.Target
	// From is the source, and To the sink of each route.
	From Label
	To   []Label
	// StoreID is equal for pipelines that are known to share a store, since their sources have the same url or the same keys.
	// It may have a password.
	StoreID string
	// Unmatched is why the routes could not be matched with their stored state. Their keys must not be used then.
	Unmatched error
}

// Source is what a source's type builds: the reader, and the store beside it.
type Source struct {
	relay.Source
	Store func(route string) state.Store
}

// RouteNames lists the pipeline's routes.
func (p Pipeline) RouteNames() []string {
	names := make([]string, len(p.Routes))
	for i, config := range p.Routes {
		names[i] = config.Name
	}
	return names
}

// RouteKeys lists the names under which the source knows the pipeline's routes.
func (p Pipeline) RouteKeys() []string {
	keys := make([]string, len(p.Routes))
	for i, config := range p.Routes {
		keys[i] = config.Key
	}
	return keys
}

// Routes lists every pipeline's routes, in the file's order.
func (c Config) Routes() []route.Config {
	var routes []route.Config
	for _, pipeline := range c.Pipelines {
		routes = append(routes, pipeline.Routes...)
	}
	return routes
}

type fileKeys struct {
	// Listen is the address for metrics, health and the status page, or "off"; see docs/operations.md#http. The default is
	// 127.0.0.1:9642.
	Listen string `yaml:"listen"`
	// Lease is how long a dead leader keeps its routes, at least "500ms". Shorter means a quicker takeover, more writes, and
	// less patience with a slow database. The default is 3s.
	Lease  time.Duration `yaml:"lease"`
	Limits struct {
		// InFlight is the most calls open at once, over all routes. It must be at least the sum of the sinks' reserves. The
		// default is 256.
		InFlight int `yaml:"in_flight"`
	} `yaml:"limits"`
	// Pipelines are the pipelines, by name. A name has up to 100 letters, digits, "_", "." and "-", as do those of sinks and
	// targets. Required.
	Pipelines *yaml.Node `yaml:"pipelines"`
}

type pipelineKeys struct {
	// Source is where the events come from. Required.
	Source *yaml.Node `yaml:"source"`
	// Sinks are where they go, by name. Each makes a route, called "pipeline/sink". Required.
	Sinks *yaml.Node `yaml:"sinks"`
	// Targets are written like sinks, but get no live events: only dead letters, and what `relay replay --into` sends. The
	// default is none.
	Targets *yaml.Node `yaml:"targets"`
}

// sourceKeys are shared by all types, which add their own.
type sourceKeys struct {
	// Type is one of the types below, each of which adds keys of its own. Required.
	Type string `yaml:"type"`
	// Start is "earliest" or "latest": where a route begins while it has no checkpoint. It is resolved once, at the route's
	// first run. On the WAL, "latest" is when `relay init` made the slot. On DynamoDB it is the start of the service's next
	// second, and shards that appear later are read whole. The default is "earliest".
	Start string `yaml:"start"`
}

const (
	mostRoutes    = 1000
	shortestLease = 500 * time.Millisecond
)

// CheckListen validates the value of "listen".
func CheckListen(address string) error {
	_, port, err := net.SplitHostPort(address)
	if _, portErr := strconv.ParseUint(port, 10, 16); address != "" && address != ListenOff && (err != nil || portErr != nil) {
		return fmt.Errorf("not an address; write it as %s or :9642, or use %s", DefaultListen, ListenOff)
	}
	return nil
}

func (d *decoder) config(root place) (Config, error) {
	var keys fileKeys
	if err := d.decode(root, &keys); err != nil {
		return Config{}, err
	}
	if err := CheckListen(keys.Listen); err != nil {
		return Config{}, d.errorAtKey(root, "listen", err.Error())
	}
	if keys.Lease = cmp.Or(keys.Lease, 3*time.Second); keys.Lease < shortestLease {
		return Config{}, d.errorAtKey(root, "lease", "too short; use at least 500ms")
	}
	pipelines, err := d.named(root, "pipelines", "add one with a source and its sinks, as in configs/relay.yaml")
	if err != nil {
		return Config{}, err
	}
	config, routes := Config{Listen: keys.Listen, InFlight: cmp.Or(keys.Limits.InFlight, 256)}, 0
	for _, at := range pipelines {
		pipeline, err := d.pipeline(at, keys.Lease)
		if err != nil {
			return Config{}, err
		}
		if routes += len(pipeline.Routes); routes > mostRoutes {
			return Config{}, d.errorAt(at, fmt.Sprintf("more than %d routes; split them over several files and processes", mostRoutes))
		}
		config.Pipelines = append(config.Pipelines, pipeline)
	}
	reserved := 0
	for _, each := range config.Routes() {
		reserved += each.Reserved
	}
	if reserved > config.InFlight {
		return Config{}, d.errorAtKey(root, "limits.in_flight", fmt.Sprintf(
			"%d is less than the %d calls that the sinks have reserved; raise it, or lower their limits.reserved, which is 1 by default", config.InFlight, reserved))
	}
	return config, nil
}

var namePattern = regexp.MustCompile(`^[\pL\pN_][\pL\pM\pN_.-]{0,99}$`)

// IsRouteName reports whether a config could have a route of this name.
func IsRouteName(name string) bool {
	pipeline, sink, _ := strings.Cut(name, "/")
	return namePattern.MatchString(pipeline) && namePattern.MatchString(sink)
}

// named returns the entries of a mapping whose keys are names that the user chose.
func (d *decoder) named(parent place, key, cure string) ([]place, error) {
	at, _ := d.child(parent, key)
	entries, err := d.entries(at)
	if err != nil {
		return nil, err
	}
	if len(entries) == 0 {
		return nil, d.errorAtKey(parent, key, "at least one is required; "+cure)
	}
	for _, entry := range entries {
		if !namePattern.MatchString(entry.key) {
			return nil, d.errorAt(entry.under(at), fmt.Sprintf("%q is not a usable name; use up to 100 letters, digits, _ . and -", entry.key))
		}
	}
	return entries, nil
}

// start reads the key "start" of a source or a sink.
func (d *decoder) start(at place, value string, otherwise relay.Point) (relay.Point, error) {
	start := cmp.Or(relay.Point(value), otherwise)
	if start != relay.Earliest && start != relay.Latest {
		return "", d.errorAtKey(at, "start", fmt.Sprintf("unknown point %q; use earliest or latest", start))
	}
	return start, nil
}

func (d *decoder) pipeline(at place, lease time.Duration) (Pipeline, error) {
	var keys pipelineKeys
	if err := d.decode(at, &keys); err != nil {
		return Pipeline{}, err
	}
	sourceAt, found := d.child(at, "source")
	if !found {
		return Pipeline{}, d.errorAtKey(at, "source", "required; add one like {type: postgres-poll, url: postgres://...}")
	}
	var shared sourceKeys
	source, sourcePrint, err := build(d, sourceAt, d.adapters.Sources, &shared)
	if err != nil {
		return Pipeline{}, err
	}
	start, err := d.start(sourceAt, shared.Start, relay.Earliest)
	if err != nil {
		return Pipeline{}, err
	}
	sinks, err := d.named(at, "sinks", "add one like `events: {type: stdout}`")
	if err != nil {
		return Pipeline{}, err
	}
	if err := d.checkConsumption(source.Source, sourceAt, start, sinks); err != nil {
		return Pipeline{}, err
	}
	pipeline := Pipeline{Name: at.key, Source: source, From: d.label(sourceAt), StoreID: cmp.Or(d.word(sourceAt, "url"), sourcePrint)}
	targets, err := d.targets(at)
	if err != nil {
		return Pipeline{}, err
	}
	for _, each := range targets {
		if each.Source, err = d.sourceFor(pipeline, sourceAt, each.at, each.Sink); err != nil {
			return Pipeline{}, err
		}
		pipeline.Targets = append(pipeline.Targets, each.Target)
	}
	for _, sinkAt := range sinks {
		sinkAt = d.withDebeziumDefaults(pipeline.Name, sourceAt, sinkAt)
		config, err := d.route(sinkAt, targets, start)
		if err == nil {
			config.Source, err = d.sourceFor(pipeline, sourceAt, sinkAt, config.Sink)
		}
		if err = cmp.Or(err, d.checkDeadLetterFormat(sourceAt, sinkAt, targets)); err != nil {
			return Pipeline{}, err
		}
		config.Name = pipeline.Name + "/" + sinkAt.key
		config.Key = config.Name
		config.Store, config.Stores, config.LeaseTTL = source.Store(config.Key), source.Store, lease
		config.Identity = d.fingerprint(sourceAt, sinkAt, config.Filter)
		config.Fingerprint += fmt.Sprint(" ", sourcePrint, " ", config.Start, " ", lease)
		pipeline.Routes, pipeline.To = append(pipeline.Routes, config), append(pipeline.To, d.label(sinkAt))
	}
	return pipeline, d.checkMatches(pipeline, sinks, targets)
}
