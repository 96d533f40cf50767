package main

import (
	"cmp"
	"fmt"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

const (
	polling, streaming = "postgres-poll", "postgres-wal"

	memoryTarget  = 128 // MiB
	memoryScatter = 1.1 // how far apart two peaks may be and count as the same
)

func sourceAt(kind, url string) string { return fmt.Sprintf("{type: %s, url: %q}", kind, url) }

// newOutbox returns the URL of a new database with an empty outbox.
func (r *rig) newOutbox() (string, error) {
	name, err := r.postgres.CreateDatabase()
	if err != nil {
		return "", err
	}
	r.databases = append(r.databases, name)
	url := r.postgres.URL(name)
	_, err = r.newSetup(sourceAt(polling, url), "unused: {type: stdout}")
	return url, err
}

func (r *rig) newBacklog(b backlog) (string, error) {
	url, err := r.newOutbox()
	if err != nil {
		return "", err
	}
	return url, b.fill(url)
}

// dropDatabases keeps one scenario's slots, vacuums and dirty pages from weighing on the next.
func (r *rig) dropDatabases() error {
	url := r.postgres.URL("postgres")
	err := testkit.Until(func() error {
		return testbed.Exec(url, "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
	})
	for _, name := range r.databases {
		err = cmp.Or(err, testbed.Exec(url, "DROP DATABASE "+name+" WITH (FORCE)"))
	}
	r.databases = nil
	return err
}

// drain starts relay on what is there, and lets it exit.
func (r *rig) drain(source, sink string) (program, error) {
	s, err := r.newSetup(source, sink)
	if err != nil {
		return program{}, err
	}
	return s.start("run", "--drain", "--listen=off")
}

// draining is relay with a new route for each run, and any further keys for its sink.
func (r *rig) draining(name, source string, events int, keys ...string) contender {
	return contender{name: name, events: events, start: func(topic string) (program, error) {
		return r.drain(source, r.kafkaSink(topic, topic, keys...))
	}}
}

// drainingWAL must come before the backlog, since it makes the slots for all its runs.
func (r *rig) drainingWAL(name, url string, events int) (contender, error) {
	source, used := sourceAt(streaming, url), 0
	var routes []string
	for run := range r.runs + 1 {
		r.slots++
		routes = append(routes, fmt.Sprintf("run%d", r.slots))
		if _, err := r.newSetup(source, routes[run]+": {type: stdout}"); err != nil {
			return contender{}, err
		}
	}
	return contender{name: name, events: events, start: func(topic string) (program, error) {
		used++
		return r.drain(source, r.kafkaSink(routes[used-1], topic))
	}}, nil
}
