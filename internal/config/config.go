// Package config reads relay's YAML file, strictly, builds its sources and sinks, and passes them to package spec.
// It learns an adapter's keys, and what they mean to a route, from the tags of the adapter's struct.
// Nothing here connects to anything.
package config

import (
	"cmp"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/spec"
)

// DefaultListen is where metrics and health are served unless "listen" says otherwise.
const DefaultListen = "127.0.0.1:9642"

// ListenOff is the value of "listen" that serves nothing.
const ListenOff = "off"

// File is a checked config file: what to run, and what only a process of its own needs.
type File struct {
	spec.Config
	// Listen is empty if the file does not set it.
	Listen string
	// Text is the content of the file that Load read.
	Text []byte
	// Origin makes the config again when its file or one of its secrets changes. Parse sets it even with an error.
	Origin Origin
}

type fileKeys struct {
	// Listen is the address for metrics, health and the status page, or "off"; see docs/reference/operations.md#http. The default is
	// 127.0.0.1:9642.
	Listen string `yaml:"listen"`
	// Lease is how long a route waits for a dead leader before a standby takes over, at least "500ms". A shorter lease gives a
	// quicker takeover. It also costs more writes, and a slow database can make the leader lose it. The default is 3s.
	Lease  time.Duration `yaml:"lease"`
	Limits struct {
		// InFlight limits how many calls to sinks are open at once, over all routes. It must be at least the sum of the sinks'
		// "limits.reserved". The default is 256.
		InFlight int `yaml:"in_flight"`
	} `yaml:"limits"`
	// Pipelines are the pipelines, by name. A name has up to 100 letters, digits, "_", "." and "-", as do those of sinks and
	// targets. Required.
	Pipelines *yaml.Node `yaml:"pipelines"`
}

type pipelineKeys struct {
	// Source is where the events come from. Required.
	Source *yaml.Node `yaml:"source"`
	// Sinks are where the events go, by name. Each sink makes a route, called "pipeline/sink". Required.
	Sinks *yaml.Node `yaml:"sinks"`
	// Targets are destinations that get no live events: only dead letters, and what `relay replay --into` sends. Write each like a
	// sink. The default is none.
	Targets *yaml.Node `yaml:"targets"`
}

// sourceKeys are shared by all types, which add their own.
type sourceKeys struct {
	// Type is one of the types below, each of which adds keys of its own. Required.
	Type string `yaml:"type"`
	// Start is "earliest" or "latest": where a route begins if it has no checkpoint. relay reads this key only at the route's first
	// run. On the WAL, "latest" is the moment when `relay init` created the slot. On DynamoDB, "latest" is the start of the next
	// second on the service's clock, and relay reads later shards from their beginning. The default is "earliest".
	Start string `yaml:"start" choices:"earliest,latest"`
}

const maxRoutes = 1000

// CheckListen validates the value of "listen".
func CheckListen(address string) error {
	if address == "" || address == ListenOff {
		return nil
	}
	_, port, err := net.SplitHostPort(address)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return fmt.Errorf("not an address; write it as %s or :9642, or use %s", DefaultListen, ListenOff)
	}
	return nil
}

// config returns every fault that it can see, joined.
func (d *decoder) config(root place) (File, error) {
	d.sections = map[string]sectionKeys{}
	var keys fileKeys
	d.decode(root, &keys)
	if err := CheckListen(keys.Listen); err != nil {
		d.refuse(root, "listen", err.Error())
	}
	draft := spec.Draft{Lease: keys.Lease, InFlight: keys.Limits.InFlight}
	routes := 0
	for _, at := range d.named(root, "pipelines", "add one with a source and its sinks, as in configs/relay.yaml") {
		pipeline := d.pipeline(at)
		draft.Pipelines = append(draft.Pipelines, pipeline)
		routes += len(pipeline.Sinks)
		if routes > maxRoutes {
			d.overflow(at, fmt.Sprintf("more than %d routes; split them over several files and processes", maxRoutes))
			return File{}, d.faults.err()
		}
	}
	built, faults := spec.Build(draft)
	for _, fault := range faults {
		section := root
		for _, name := range fault.Section {
			section, _ = d.child(section, name)
		}
		d.refuse(section, fault.Key, fault.Problem)
	}
	if err := d.faults.err(); err != nil {
		return File{}, err
	}
	return File{Config: built, Listen: keys.Listen}, nil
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
		if err := spec.CheckName(entry.key); err != nil {
			d.faults.add(d.errorAt(entry.under(at), err.Error()), fault{node: entry.node})
		}
	}
	return entries
}

// pipeline is incomplete if it has recorded a fault.
func (d *decoder) pipeline(at place) spec.PipelineDraft {
	d.decode(at, &pipelineKeys{})
	var shared sourceKeys
	source := d.source(at, &shared)
	pipeline := spec.PipelineDraft{
		Name:    at.key,
		Source:  source.source,
		Start:   relay.Point(shared.Start),
		Label:   d.label(source),
		StoreID: cmp.Or(strings.Join(d.values(source, roleStore), " "), source.digest),
		Digest:  source.digest,
	}
	sinks := d.named(at, "sinks", "add one like `events: {type: stdout}`")
	var targets []place
	if _, found := d.child(at, "targets"); found {
		targets = d.named(at, "targets", "add one like a sink, or remove the key")
	}
	for _, targetAt := range targets {
		target := d.target(targetAt)
		target.TypedChanges = d.needsTypedChanges(source.at, targetAt)
		pipeline.Targets = append(pipeline.Targets, target)
	}
	targetsUnknown := len(targets) == 0 && d.faults.hasUnread(joinPath(at.path, "targets"))
	for _, sinkAt := range sinks {
		sinkAt = d.withDebeziumDefaults(pipeline.Name, source.at, sinkAt)
		sink := d.sink(sinkAt, source)
		sink.TypedChanges = d.needsTypedChanges(source.at, sinkAt)
		if d.mayBeDebezium(source.at, "preset") || d.mayBeDebezium(sinkAt, "format") {
			d.skipIfAbsent(sinkAt, "topic") // It would have a default.
		}
		if targetsUnknown && sink.DeadLetter != "" {
			d.skip(d.descend(sinkAt, "dead_letter")) // It may well name one of them.
		}
		pipeline.Sinks = append(pipeline.Sinks, sink)
	}
	return pipeline
}

// source builds a pipeline's source. If that fails, it tries again with the value of each field's `example` tag. The sinks
// can then be checked against a source whose only fault is its url, which is often a variable that is not set.
func (d *decoder) source(pipeline place, shared *sourceKeys) instance {
	at, found := d.child(pipeline, "source")
	if !found {
		d.refuse(at, "", "required; add one like {type: postgres-poll, url: postgres://...}")
		return unknownInstance(at)
	}
	built := d.build(at, d.adapters.Sources, shared)
	if built.digest != "" {
		return built
	}
	for _, each := range keysOf(built.keys) {
		if example := each.field.Tag.Get("example"); example != "" {
			at = withValue(at, each.name, example)
		}
	}
	built.source = d.sourceAgain(at)
	return built
}

// sourceAgain builds a source and records no fault. It returns nil if there is one.
func (d *decoder) sourceAgain(at place) relay.Source {
	recorded := d.faults
	d.faults = faults{overflow: recorded.overflow}
	built := d.build(at, d.adapters.Sources, &sourceKeys{})
	recorded.overflow = d.faults.overflow
	d.faults = recorded
	if built.digest == "" {
		return nil
	}
	return built.source
}
