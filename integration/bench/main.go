// Command bench measures relay, beside Debezium and bare pumps and under faults, on one Postgres
// and one real Kafka broker. It exits 1 if a target is missed. docs/performance.md has the method.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// rig is what all scenarios share.
type rig struct {
	bin, dir, chart string
	// relay is the path of the binary under test, and baseline the commit that it is compared with.
	relay, baseline string
	events, runs    int
	postgres        *testbed.Postgres
	kafka           *testbed.Kafka
	topics, slots   int
	databases       []string
	missed          bool
	// rates and latencies are for the chart.
	rates     []samples
	latencies []latencies
}

type scenario struct {
	name string
	run  func(*rig) error
}

var scenarios = []scenario{
	{"rate", (*rig).rateAgainstRivals},
	{"baseline", (*rig).rateAgainstBaseline},
	{"latency", (*rig).latencyAgainstRivals},
	{"application", (*rig).costToApplication},
	{"shapes", (*rig).otherShapes},
	{"payloads", (*rig).largePayloads},
	{"queue", (*rig).slowQueue},
	{"backlog", (*rig).longBacklog},
	{"idle", (*rig).idleRoutes},
	{"progress", (*rig).progressModes},
	{"transaction", (*rig).oneLargeTransaction},
	{"shards", (*rig).rateAgainstShards},
	{"bulkhead", (*rig).bulkheads},
	{"throttle", (*rig).throttling},
	{"poison", (*rig).onePoisonEvent},
	{"failing-webhook", (*rig).failingAggregatesAtAWebhook},
	{"failing-kafka", (*rig).failingAggregatesInKafka},
	{"parked", (*rig).manyParkedEvents},
	{"takeover", (*rig).takeovers},
	{"replay", (*rig).replayBesideLiveTraffic},
}

func main() {
	r := &rig{}
	flag.StringVar(&r.bin, "bin", "bin", "absolute path of the folder with relay and pump")
	flag.StringVar(&r.chart, "chart", "docs/benchmark.svg", "where to draw the chart, if both rate and latency run")
	flag.StringVar(&r.baseline, "baseline", testbed.FirstRelease, "the commit that the scenario baseline builds and compares with")
	flag.IntVar(&r.events, "events", 1_000_000, "events in the backlog")
	flag.IntVar(&r.runs, "runs", 3, "timed runs of each program")
	only := flag.String("only", "", "comma-separated scenarios to run; empty for all")
	flag.Parse()
	r.relay = filepath.Join(r.bin, "relay")
	if err := r.run(*only); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func (r *rig) run(only string) (err error) {
	testkit.IsolateAWS()
	if r.dir, err = os.MkdirTemp("", "relay-bench-"); err != nil {
		return err
	}
	defer os.RemoveAll(r.dir)
	if r.postgres, err = testbed.StartPostgres("max_wal_size=4GB", "max_connections=700", "max_replication_slots=210", "max_wal_senders=210"); err != nil {
		return err
	}
	defer r.postgres.Close()
	if r.kafka, err = testbed.StartKafkaForSpeed(); err != nil {
		return err
	}
	defer r.kafka.Close()
	ran := false
	for _, s := range scenarios {
		if only == "" || slices.Contains(strings.Split(only, ","), s.name) {
			ran = true
			fmt.Printf("\n== %s\n", s.name)
			if err := cmp.Or(s.run(r), r.dropDatabases()); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
		}
	}
	if r.rates != nil && r.latencies != nil {
		if err := r.drawChart(r.chart); err != nil {
			return err
		}
	}
	switch {
	case !ran:
		return fmt.Errorf("no scenario is called %q", only)
	case r.missed:
		return errors.New("a target was missed")
	}
	return nil
}

func (r *rig) target(met bool, format string, arguments ...any) {
	verdict := "met   "
	if !met {
		verdict, r.missed = "MISSED", true
	}
	fmt.Printf("%s  %s\n", verdict, fmt.Sprintf(format, arguments...))
}
