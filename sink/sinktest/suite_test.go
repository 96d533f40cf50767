package sinktest

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

const memoryLimit = 1000

// memory is a sink and its destination. It has every feature, and at most one bug.
type memory struct {
	bug                   string
	serial, transactional bool
	// testEnded releases the calls that a bug has blocked.
	testEnded chan struct{}

	mutex            sync.Mutex
	stored           []*relay.Event
	seen             map[string]bool
	hung, discarding bool
	// epochs counts the writers of each route, and committed has the tokens of the committed transactions.
	epochs    map[string]int
	committed map[string]bool
	counter   int
}

func newMemory(t *testing.T, bug string, serial, transactional bool) Subject {
	m := &memory{
		bug: bug, serial: serial, transactional: transactional, testEnded: make(chan struct{}),
		seen: map[string]bool{}, epochs: map[string]int{}, committed: map[string]bool{},
	}
	t.Cleanup(func() { close(m.testEnded) })
	set := func(flag *bool, value bool) {
		m.mutex.Lock()
		defer m.mutex.Unlock()
		*flag = value
	}
	return Subject{
		Sink: m, Read: m.read, TooLarge: memoryLimit, Events: 300, Deduplicates: !transactional,
		Discard: func() { set(&m.discarding, true) },
		Hang: func() func() {
			set(&m.hung, true)
			return func() { set(&m.hung, false) }
		},
	}
}

func (m *memory) read() (messages []Message, _ error) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	for _, event := range m.stored {
		message, err := DecodeEnvelope(format.Envelope(event))
		if err != nil {
			return nil, err
		}
		messages = append(messages, message)
	}
	return messages, nil
}

func (m *memory) Features() relay.SinkFeatures {
	return relay.SinkFeatures{Check: m.check, Compaction: m}
}

func (m *memory) check(ctx context.Context, report *relay.Report, options relay.WriteOptions) {
	report.Pass(relay.CheckConnection, "it answers")
	switch m.bug {
	case "Check sends an event":
		m.stored = append(m.stored, &relay.Event{ID: "probe"})
	case "Check fences":
		_, _ = m.Connect(ctx, options)
	case "Check fails":
		report.Fail("topic", "no topic; create it")
	}
}

func (m *memory) TopicOf(*relay.Event) string                   { return "log" }
func (m *memory) MayWrite(string) bool                          { return m.bug != "denies its topic" }
func (*memory) Brokers() []string                               { return nil }
func (*memory) ClusterID(context.Context, time.Duration) string { return "" }

func (*memory) Policies(context.Context, time.Duration) (relay.TopicPolicies, error) {
	return relay.TopicPolicies{Existing: map[string]relay.TopicPolicy{"log": relay.NotCompacted}}, nil
}

func (m *memory) Connect(ctx context.Context, options relay.WriteOptions) (relay.Writer, error) {
	if m.bug == "cannot connect" {
		return nil, errors.New("refused")
	}
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if m.bug == "fences other routes" {
		options.Route = ""
	}
	m.epochs[options.Route]++
	return &memoryWriter{memory: m, options: options, epoch: m.epochs[options.Route], connecting: ctx}, nil
}

type memoryWriter struct {
	*memory
	options    relay.WriteOptions
	connecting context.Context
	epoch      int
	// The mutex guards these.
	uncommitted               []*relay.Event
	token                     string
	closed, dropped, timedOut bool
	// storedLate counts the events that were stored after their call timed out, and late has their addresses.
	storedLate int
	late       []*relay.Event
}

func (w *memoryWriter) Limits() relay.CallLimits {
	if w.bug == "has no limits" {
		return relay.CallLimits{}
	}
	return relay.CallLimits{Events: 10, Bytes: 1 << 20, Serial: w.serial}
}

func (w *memoryWriter) Lane(_ context.Context, event *relay.Event) (relay.Lane, error) {
	if w.bug == "takes turns among lanes" {
		w.counter++
		return relay.Lane{Partition: int32(w.counter % 4)}, nil
	}
	return relay.Lane{Destination: "log", Partition: int32(len(event.AggregateID) % 2)}, nil
}

func (w *memoryWriter) Close() {
	w.mutex.Lock()
	w.closed = true
	hung := w.hung
	if w.bug == "commits on Close" {
		w.stored = append(w.stored, w.uncommitted...)
	}
	w.mutex.Unlock()
	if hung && w.bug == "waits in Close" {
		<-w.testEnded
	}
}

func (w *memoryWriter) Publish(ctx context.Context, _ relay.Lane, events []*relay.Event) []relay.Result {
	w.mutex.Lock()
	hung := w.hung
	w.mutex.Unlock()
	switch {
	case hung && w.bug == "ignores its deadline":
		<-w.testEnded
	case hung && w.bug != "accepts without an answer":
		<-ctx.Done()
	}
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if hung && strings.HasPrefix(w.bug, "knows late events") {
		w.stored = append(w.stored, events...)
		w.storedLate, w.late = len(events), events
	}
	first := len(w.stored)
	results := make([]relay.Result, len(events))
	var err error
	for i, event := range events {
		if err != nil && w.serial && w.bug != "goes on after a failure" {
			results[i].Err = errors.New("an earlier event failed")
			continue
		}
		err = w.store(ctx, event)
		results[i] = relay.ResultOf(err)
	}
	switch w.bug {
	case "stores a call backwards":
		slices.Reverse(w.stored[first:])
	case "reverses its results":
		slices.Reverse(results)
	case "omits a result":
		return results[1:]
	case "gives no reason":
		for i := range results {
			results[i].Err = nil
		}
	}
	return results
}

func (w *memoryWriter) store(ctx context.Context, event *relay.Event) error {
	switch {
	case w.bug == "keeps Connect's context" && w.connecting.Err() != nil:
		return w.connecting.Err()
	case w.closed && w.bug == "panics after Close":
		panic("closed")
	case w.closed && w.bug == "rejects after Close", ctx.Err() != nil && w.bug == "rejects on a timeout":
		return relay.Rejected.Wrap(errors.New("too late"))
	case w.closed:
		return relay.Broken.Wrap(errors.New("closed"))
	case ctx.Err() != nil:
		w.timedOut = true
		return ctx.Err()
	case w.bug == "knows late events by position" && w.storedLate > 0:
		w.storedLate--
		return nil
	case w.bug == "knows late events by address" && slices.Contains(w.late, event):
		return nil
	case w.timedOut && w.bug == "never recovers":
		return errors.New("the connection is lost")
	case len(event.Payload) >= memoryLimit:
		return relay.Rejected.Wrap(errors.New("too large"))
	case w.discarding:
		w.dropped = true
		return nil
	case w.bug == "rejects NUL" && strings.Contains(event.Type, "\x00"):
		return relay.Rejected.Wrap(errors.New("NUL"))
	case w.bug == "loses an event" && event.ID == "e77":
		return nil
	}
	if w.transactional && w.bug != "shows uncommitted events" {
		w.uncommitted = append(w.uncommitted, event)
		return nil
	}
	if key := w.deduplicationKey(event); !w.seen[key] || w.bug == "keeps repeats" {
		w.seen[key] = true
		w.stored = append(w.stored, w.copyOf(event))
	}
	return nil
}

func (w *memoryWriter) deduplicationKey(event *relay.Event) string {
	switch w.bug {
	case "ignores the scope":
		return event.Sequence + event.ID
	case "ignores the sequence":
		return w.options.Scope + event.ID
	}
	return w.options.Scope + event.Sequence + event.ID
}

func (w *memoryWriter) copyOf(event *relay.Event) *relay.Event {
	stored := *event
	switch w.bug {
	case "drops headers":
		stored.Headers = nil
	case "keeps ten headers":
		stored.Headers = stored.Headers[:min(10, len(stored.Headers))]
	case "drops the replay":
		stored.Replay = ""
	case "makes NULL empty":
		stored.Payload = append([]byte{}, stored.Payload...)
	case "takes bytes for text":
		if len(stored.Payload) > 0 {
			stored.Payload = []byte(strings.ToValidUTF8(string(stored.Payload), "?"))
		}
	case "changes the event":
		event.Payload[0] = ' '
	}
	return &stored
}

func (w *memoryWriter) Features() relay.WriterFeatures {
	features := relay.WriterFeatures{Confirm: w.confirm, Reread: w.reread, Destination: "log"}
	if w.transactional {
		features.Transactor = w
	}
	return features
}

func (w *memoryWriter) confirm(context.Context) error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.dropped && w.bug != "always confirms" {
		return relay.Broken.Wrap(errors.New("dropped"))
	}
	return nil
}

func (w *memoryWriter) reread(_ context.Context, _ string, visit func(relay.Receipt) error) (relay.Coverage, error) {
	for i, event := range w.stored {
		err := visit(relay.Receipt{ID: event.ID, Replayed: event.Replay != "", Log: "log", Offset: strconv.Itoa(i)})
		if err != nil && w.bug != "ignores the visitor's error" {
			return relay.Coverage{}, err
		}
	}
	if w.bug == "consumes what it rereads" {
		w.stored = nil
	}
	return relay.Coverage{}, nil
}

func (w *memoryWriter) Prepare(context.Context) (string, error) {
	w.counter++
	w.token = strconv.Itoa(w.counter)
	return w.token, nil
}

func (w *memoryWriter) Commit(context.Context) error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.epoch != w.epochs[w.options.Route] && w.bug != "does not fence" {
		return errors.New("fenced")
	}
	w.stored = append(w.stored, w.uncommitted...)
	w.uncommitted = nil
	w.committed[w.token] = w.bug != "forgets its commits"
	return nil
}

func (w *memoryWriter) Committed(_ context.Context, token string) (bool, error) {
	return w.committed[token] || w.bug == "takes prepared for committed", nil
}

// recorder keeps a rule's failure from failing the real test.
type recorder struct {
	testing.TB
	failure string
}

func (r *recorder) Fatalf(text string, arguments ...any) {
	r.failure = fmt.Sprintf(text, arguments...)
	runtime.Goexit()
}

// failureOf runs one rule on a simulated clock, so that waiting for a deadline takes no time.
func failureOf(t *testing.T, name string, newSubject func(*testing.T) Subject) (failure string) {
	synctest.Test(t, func(t *testing.T) {
		subject, recorded := newSubject(t), &recorder{TB: t}
		var running sync.WaitGroup
		running.Go(func() { ruleNamed(name).run(recorded, subject) })
		running.Wait()
		failure = recorded.failure
	})
	return failure
}

func ruleNamed(name string) rule {
	return rules[slices.IndexFunc(rules, func(r rule) bool { return r.name == name })]
}

func TestCorrectSinksPass(t *testing.T) {
	for name, mode := range map[string][2]bool{"concurrent": {false, false}, "serial": {true, false}, "transactional": {true, true}} {
		t.Run(name, func(t *testing.T) {
			Run(t, func(t *testing.T) Subject { return newMemory(t, "", mode[0], mode[1]) })
		})
	}
}

func TestBrokenSinksFailAndTheRuleIsNamed(t *testing.T) {
	covered := map[string]bool{}
	for _, c := range []struct {
		bug, rule string
		// statement is the rule's own unless it is set.
		statement     string
		transactional bool
	}{
		{bug: "cannot connect", rule: "Limits", statement: connectRule},
		{bug: "keeps Connect's context", rule: "Fields", statement: acceptRule},
		{bug: "omits a result", rule: "Fields", statement: resultsRule},
		{bug: "gives no reason", rule: "Rejection", statement: resultsRule},
		{bug: "changes the event", rule: "Fields", statement: readOnlyRule},
		{bug: "ignores its deadline", rule: "Outage", statement: deadlineRule},
		{bug: "panics after Close", rule: "Close", statement: panicRule},
		{bug: "has no limits", rule: "Limits"},
		{bug: "takes turns among lanes", rule: "Lanes"},
		{bug: "drops headers", rule: "Fields"},
		{bug: "drops the replay", rule: "Replays"},
		{bug: "keeps ten headers", rule: "TraceContext"},
		{bug: "makes NULL empty", rule: "Values"},
		{bug: "takes bytes for text", rule: "Values"},
		{bug: "rejects NUL", rule: "Values"},
		{bug: "stores a call backwards", rule: "Order"},
		{bug: "loses an event", rule: "Order"},
		{bug: "reverses its results", rule: "Rejection"},
		{bug: "goes on after a failure", rule: "Rejection"},
		{bug: "ignores the scope", rule: "Repeats"},
		{bug: "ignores the sequence", rule: "Repeats"},
		{bug: "keeps repeats", rule: "Repeats"},
		{bug: "rejects on a timeout", rule: "ExpiredContext"},
		{bug: "rejects on a timeout", rule: "Outage"},
		{bug: "accepts without an answer", rule: "Outage"},
		{bug: "never recovers", rule: "Outage"},
		{bug: "knows late events by position", rule: "Retries"},
		{bug: "knows late events by address", rule: "Retries"},
		{bug: "rejects after Close", rule: "Close"},
		{bug: "waits in Close", rule: "CloseInOutage"},
		{bug: "does not fence", rule: "Transactor", transactional: true},
		{bug: "fences other routes", rule: "Transactor", transactional: true},
		{bug: "shows uncommitted events", rule: "Transactor", transactional: true},
		{bug: "commits on Close", rule: "Transactor", transactional: true},
		{bug: "forgets its commits", rule: "Transactor", transactional: true},
		{bug: "takes prepared for committed", rule: "Transactor", transactional: true},
		{bug: "always confirms", rule: "Confirm"},
		{bug: "consumes what it rereads", rule: "Reread"},
		{bug: "ignores the visitor's error", rule: "Reread"},
		{bug: "Check sends an event", rule: "Check"},
		{bug: "Check fails", rule: "Check"},
		{bug: "Check fences", rule: "Check", transactional: true},
		{bug: "denies its topic", rule: "Compaction"},
	} {
		if c.statement == "" {
			c.statement = ruleNamed(c.rule).statement
			covered[c.rule] = true
		}
		failure := failureOf(t, c.rule, func(t *testing.T) Subject { return newMemory(t, c.bug, true, c.transactional) })
		if !strings.HasPrefix(failure, "broken rule: "+c.statement+"\n") {
			t.Errorf("for a sink that %s, the rule %s gave %q", c.bug, c.rule, failure)
		}
	}
	for _, rule := range rules {
		if !covered[rule.name] {
			t.Errorf("no broken sink tests the rule %s", rule.name)
		}
	}
}

func TestSubjectCanExcuseWhatItsDestinationCannotDo(t *testing.T) {
	for _, c := range []struct {
		bug, rule string
		serial    bool
		excuse    func(*Subject)
	}{
		{"rejects NUL", "Values", true, func(s *Subject) { s.MayReject = true }},
		{"rejects NUL", "Values", true, func(s *Subject) { s.Avoid = []string{"\x00"} }},
		{"keeps repeats", "Repeats", true, func(s *Subject) { s.Deduplicates = false }},
		{"stores a call backwards", "Order", true, func(s *Subject) { s.Unordered = true }},
		// A writer that is not Serial never gets two events of one aggregate in a call.
		{"stores a call backwards", "Order", false, func(*Subject) {}},
	} {
		failure := failureOf(t, c.rule, func(t *testing.T) Subject {
			subject := newMemory(t, c.bug, c.serial, false)
			c.excuse(&subject)
			return subject
		})
		if failure != "" {
			t.Errorf("for a sink that %s: %s", c.bug, failure)
		}
	}
}

func TestRulesThatDoNotApplyAreLeftOut(t *testing.T) {
	subject := newMemory(t, "", false, false)
	subject.Hang = nil
	subject.Skip = []string{"Values"}
	confirms := relay.WriterFeatures{Confirm: func(context.Context) error { return nil }}
	for name, want := range map[string]bool{"Order": true, "Confirm": true, "Values": false, "Outage": false, "Transactor": false} {
		if got := ruleNamed(name).appliesTo(subject, confirms); got != want {
			t.Errorf("the rule %s applies: %t", name, got)
		}
	}
}
