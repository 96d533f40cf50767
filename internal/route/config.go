package route

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/backoff"
	"github.com/relay/relay/internal/delivery"
	"github.com/relay/relay/internal/identity"
	"github.com/relay/relay/internal/lease"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/tracing"
)

// MostInFlight bounds a route's calls, even if its limits are only observed.
const MostInFlight = 4096

// Config is what a route is made of.
type Config struct {
	// Name is "pipeline/sink".
	Name string
	// Key is the name under which the store, the source and the sink know the route. A rename does not change it.
	Key    string
	Source relay.Source
	Sink   relay.Sink
	Store  relay.Store
	// Identity is what the route reads and sends, and Stores has the other routes' state. A replay has neither.
	Identity identity.Fingerprint
	Stores   identity.Stores
	// Beside is that of the route's identity.Match.
	Beside []identity.Stored
	// Match, unless it is nil, is called before the first attempt. It finds the Key, the Store and Beside.
	Match func(context.Context) (identity.Match, error)
	// Start applies while the route has no checkpoint.
	Start    relay.Point
	LeaseTTL time.Duration
	Filter   Filter
	// Selects is set if the source leaves some events out by itself, as that of a replay does.
	Selects  func(*relay.Event) bool
	OnReject Policy
	// DeadLetter takes expired events, and rejected ones if that is the policy. It may be nil otherwise.
	DeadLetter *Target
	// NoReplay is set for a sink that is to get no replay.
	NoReplay bool
	// Fingerprint is equal for configs that differ only in their Tuning.
	Fingerprint string
	Tuning
}

// WithMatch returns the config of a route whose state has been found.
func (c Config) WithMatch(match identity.Match) Config {
	c.applyMatch(match)
	return c
}

// applyMatch writes only the fields that it has to, since other goroutines may be reading the rest.
func (c *Config) applyMatch(match identity.Match) {
	c.Key = match.Key
	c.Store = c.Stores(match.Key)
	c.Beside = match.Beside
	c.Match = nil
}

// Naming is the route's name and fingerprint.
func (c Config) Naming() identity.Naming {
	return identity.Naming{Name: c.Name, Fingerprint: c.Identity}
}

// Policy says what becomes of a rejected event.
type Policy string

// The values of the key "on_reject".
const (
	Park       Policy = "park"
	Halt       Policy = "halt"
	DeadLetter Policy = "dead_letter"
)

// Target is a sink that gets no live events.
type Target struct {
	Name     string
	Sink     relay.Sink
	NoReplay bool
	// Source is the pipeline's, with its events in the shape that the Sink's format needs.
	Source relay.Source
	Tuning
}

// Tuning is the part of a Config that a running route can take on.
type Tuning struct {
	// InFlight bounds the open calls. Reserved of them are kept for this route in the pool that all routes share.
	InFlight, Reserved int
	// Buffer bounds the bytes of the events that are read and not yet delivered.
	Buffer int
	// Rate is in events per second. Zero is no limit.
	Rate int
	// Observe counts what the limits on calls and rate would hold back, and lets it through.
	Observe     bool
	Timeout     time.Duration
	Backoff     backoff.Policy
	Breaker     resilience.BreakerSettings
	MaxAttempts int
	Parked      ParkedLimits
	// TTL is how long after its Time an event expires. Zero is never.
	TTL time.Duration
}

func (t *Tuning) deliverySettings() delivery.Settings {
	return delivery.Settings{
		InFlight: t.InFlight, Rate: t.Rate, Observe: t.Observe, ObservedInFlight: MostInFlight,
		Timeout: t.Timeout, Backoff: t.Backoff, Breaker: t.Breaker,
	}
}

// ParkedLimits bound a route's parked and deferred events.
type ParkedLimits struct {
	// Events is the number of parked events past which the route halts. The default is 10000000.
	Events int `yaml:"max_events"`
	// Bytes is the total size of parked events above which the route halts. The default is 10GiB.
	Bytes int `yaml:"max_bytes" unit:"bytes"`
	// Aggregates is the number of parked aggregates past which the route halts, and of deferred aggregates at which it stops
	// reading. Each takes memory. The default is 250000.
	Aggregates int `yaml:"max_aggregates"`
	// DeferredBytes is the total size of deferred events at which the route stops reading until some are delivered. The default
	// is 10GiB.
	DeferredBytes int `yaml:"max_deferred_bytes" unit:"bytes"`
	// RetryEvery is how often parked aggregates are tried again. The default is 1m.
	RetryEvery time.Duration `yaml:"retry_every"`
}

// Host is what the routes of one process share. It must not be copied.
type Host struct {
	// Holder names the process in leases. Name, unlike it, survives a restart.
	Holder, Name string
	Pool         *resilience.Pool
	// Tracer is nil while tracing is off.
	Tracer *tracing.Tracer

	load lease.Load
}

// NewHost stands for this process.
func NewHost(pool *resilience.Pool) *Host {
	name, _ := os.Hostname() // Only a label; the random part makes the holder unique.
	return &Host{Name: name, Holder: fmt.Sprintf("%s:%d:%s", name, os.Getpid(), strings.ToLower(rand.Text()[:8])), Pool: pool}
}
