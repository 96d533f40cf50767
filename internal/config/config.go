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
	Source  relay.Source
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

// config returns every fault that it can see, joined.
func (d *decoder) config(root place) (Config, error) {
	d.sections = map[string]sectionKeys{}
	var keys fileKeys
	d.decode(root, &keys)
	if err := CheckListen(keys.Listen); err != nil {
		d.refuse(root, "listen", err.Error())
	}
	if keys.Lease = cmp.Or(keys.Lease, 3*time.Second); keys.Lease < shortestLease {
		d.refuse(root, "lease", "too short; use at least 500ms")
	}
	config, routes := Config{Listen: keys.Listen, InFlight: cmp.Or(keys.Limits.InFlight, 256)}, 0
	for _, at := range d.named(root, "pipelines", "add one with a source and its sinks, as in configs/relay.yaml") {
		pipeline := d.pipeline(at, keys.Lease)
		if routes += len(pipeline.Routes); routes > mostRoutes {
			return Config{}, d.overflow(at, fmt.Sprintf("more than %d routes; split them over several files and processes", mostRoutes))
		}
		config.Pipelines = append(config.Pipelines, pipeline)
	}
	reserved := 0
	for _, each := range config.Routes() {
		reserved += min(each.Reserved, each.InFlight) // More than that is a fault of the sink's.
	}
	if reserved > config.InFlight {
		d.refuse(root, "limits.in_flight", fmt.Sprintf(
			"%d is less than the %d calls that the sinks have reserved; raise it, or lower their limits.reserved, which is 1 by default", config.InFlight, reserved))
	}
	if err := d.faults.err(); err != nil {
		return Config{}, err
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
func (d *decoder) named(parent place, key, fix string) []place {
	at, _ := d.child(parent, key)
	entries := d.readEntries(at)
	if len(entries) == 0 {
		d.refuse(at, "", "at least one is required; "+fix)
	}
	// With the name left out, the keys of one source or sink would each be taken for a name.
	if inner, found := d.child(at, "type"); found && inner.node.Kind == yaml.ScalarNode {
		d.unreadable(at, d.errorAt(at, "each entry needs a name; write one on a line of its own, and indent its keys below it"))
		return nil
	}
	for _, entry := range entries {
		if !namePattern.MatchString(entry.key) {
			d.faults.add(d.errorAt(entry.under(at), fmt.Sprintf("%q is not a usable name; use up to 100 letters, digits, _ . and -", entry.key)), fault{node: entry.node})
		}
	}
	return entries
}

// start reads the key "start" of a source or a sink.
func (d *decoder) start(at place, value string, otherwise relay.Point) relay.Point {
	start := cmp.Or(relay.Point(value), otherwise)
	if start != relay.Earliest && start != relay.Latest {
		d.refuse(at, "start", fmt.Sprintf("unknown point %q; use earliest or latest", start))
		return otherwise
	}
	return start
}

// pipeline is incomplete if it has recorded a fault. Its source and its sinks may then be nil.
func (d *decoder) pipeline(at place, lease time.Duration) Pipeline {
	var keys pipelineKeys
	d.decode(at, &keys)
	var shared sourceKeys
	var source relay.Source
	var sourcePrint string
	sourceAt, found := d.child(at, "source")
	if !found {
		d.refuse(sourceAt, "", "required; add one like {type: postgres-poll, url: postgres://...}")
	} else {
		var made built
		made, sourcePrint = build(d, sourceAt, d.adapters.Sources, &shared)
		source = made.source
		if sourcePrint == "" {
			source = d.standIn(sourceAt)
		}
	}
	start := d.start(sourceAt, shared.Start, relay.Earliest)
	sinks := d.named(at, "sinks", "add one like `events: {type: stdout}`")
	d.checkConsumption(source, sourceAt, start, sinks)
	pipeline := Pipeline{Name: at.key, Source: source, From: d.label(sourceAt), StoreID: cmp.Or(d.word(sourceAt, "url"), sourcePrint)}
	targets := d.targets(at)
	for _, each := range targets {
		each.Source = d.sourceFor(pipeline, sourceAt, each.at)
		each.Sink = withOutboxColumns(each.Sink, source)
		pipeline.Targets = append(pipeline.Targets, each.Target)
	}
	for _, sinkAt := range sinks {
		sinkAt = d.withDebeziumDefaults(pipeline.Name, sourceAt, sinkAt)
		config := d.route(at, sinkAt, targets, start)
		config.Source = d.sourceFor(pipeline, sourceAt, sinkAt)
		config.Sink = withOutboxColumns(config.Sink, source)
		d.checkDeadLetterFormat(sourceAt, sinkAt, targets)
		if d.mayBeDebezium(sourceAt, "preset") || d.mayBeDebezium(sinkAt, "format") {
			d.skipIfAbsent(sinkAt, "topic") // It would have a default.
		}
		if len(d.faults.found) == 0 {
			config.Name = pipeline.Name + "/" + sinkAt.key
			config.Key = config.Name
			config.Store, config.Stores, config.LeaseTTL = source.Store(config.Key), source.Store, lease
			config.Identity = d.fingerprint(sourceAt, sinkAt, config.Filter)
			config.Fingerprint += fmt.Sprint(" ", sourcePrint, " ", config.Start, " ", lease)
		}
		pipeline.Routes, pipeline.To = append(pipeline.Routes, config), append(pipeline.To, d.label(sinkAt))
	}
	d.checkMatches(pipeline, sinks, targets)
	return pipeline
}

// standIn builds a faulty source again with a made-up url. Sinks can then be checked against a source whose
// only fault is its url, which is often a variable that is not set. Otherwise the result is empty.
func (d *decoder) standIn(sourceAt place) relay.Source {
	return d.sourceAgain(withValue(sourceAt, "url", "postgres://localhost/app"))
}

// sourceAgain builds a source and records no fault. The result is empty if there is one.
func (d *decoder) sourceAgain(sourceAt place) relay.Source {
	recorded := d.faults
	d.faults = faults{overflow: recorded.overflow}
	made, fingerprint := build(d, sourceAt, d.adapters.Sources, &sourceKeys{})
	recorded.overflow = d.faults.overflow
	if d.faults = recorded; fingerprint == "" {
		return nil
	}
	return made.source
}
