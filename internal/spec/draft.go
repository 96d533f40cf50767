package spec

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/route"
)

// Draft is a config as its author wrote it. A zero setting means the default.
// The caller checks the names, with CheckName, and that no two are the same.
type Draft struct {
	Lease     time.Duration
	InFlight  int
	Pipelines []PipelineDraft
}

// PipelineDraft is a pipeline of a Draft.
type PipelineDraft struct {
	Name string
	// Source is nil if it could not be built. Build then makes the checks that need no source.
	Source relay.Source
	Start  relay.Point
	Label  Label
	// StoreID and SourceUnknown become the Pipeline's.
	StoreID       string
	SourceUnknown bool
	// Digest changes with the source's settings. A reload restarts the routes whose digests have changed.
	Digest string
	// Targets use only Name, Sink, TypedChanges, Tuning, NoReplay, Templates and Digest.
	Sinks, Targets []SinkDraft
}

// SinkDraft is a sink or a target of a PipelineDraft.
type SinkDraft struct {
	Name string
	// Sink is nil if it could not be built.
	Sink relay.Sink
	// TypedChanges says that the config asks for row changes in Debezium's envelope. Unlike
	// the sink's feature of that name, it is known even if Sink or the source is nil.
	TypedChanges bool
	Start        relay.Point
	Tuning       route.Tuning
	Filter       route.Filter
	OnReject     route.Policy
	// DeadLetter is the name of a target.
	DeadLetter string
	NoReplay   bool
	// Templates are the sink's own settings that may hold placeholders.
	Templates []Template
	Label     Label
	Identity  identity.Fingerprint
	// Digest changes with the sink's own settings.
	Digest string
}

// NewFilter takes the wanted values of each header by its name.
func NewFilter(aggregateTypes, eventTypes []string, headers map[string][]string) route.Filter {
	filter := route.Filter{AggregateTypes: aggregateTypes, EventTypes: eventTypes}
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		filter.Headers = append(filter.Headers, route.HeaderCondition{Name: name, Values: headers[name]})
	}
	return filter
}

// Template is the text of a setting such as a topic, with its dotted key.
type Template struct{ Key, Text string }

// Fault is a mistake in a Draft. It names its place as the config file does.
type Fault struct {
	// Section is a path such as pipelines, app, sinks, events. A name in it may hold dots.
	Section []string
	// Key is a dotted key in the section, or empty if the section itself is at fault.
	Key     string
	Problem string
}

var namePattern = regexp.MustCompile(`^[\pL\pN_][\pL\pM\pN_.-]{0,99}$`)

// CheckName checks the name of a pipeline, a sink or a target.
func CheckName(name string) error {
	if !namePattern.MatchString(name) {
		return fmt.Errorf("%q is not a usable name; use up to 100 letters, digits, _ . and -", name)
	}
	return nil
}

// IsRouteName reports whether a config could have a route of this name.
func IsRouteName(name string) bool {
	pipeline, sink, _ := strings.Cut(name, "/")
	return namePattern.MatchString(pipeline) && namePattern.MatchString(sink)
}
