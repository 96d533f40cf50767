package main

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

const idleSettling, idleLength = 2 * time.Second, 15 * time.Second

// idleCost is that of a process whose routes have each delivered an event, and have no more.
type idleCost struct{ peakMiB, connections, percent, postgresPercent float64 }

func (r *rig) idleRoutes() error {
	for _, kind := range []string{polling, streaming} {
		var costs []idleCost
		counts := []int{1, 20, 200}
		for _, routes := range counts {
			cost, err := r.idle(kind, routes)
			if err = cmp.Or(err, r.dropDatabases()); err != nil {
				return err
			}
			costs = append(costs, cost)
			fmt.Printf("%s, %3d routes: %.0f MiB, %.0f connections to Postgres, %.2f%% of a core, and %.2f%% in Postgres\n",
				kind, routes, cost.peakMiB, cost.connections, cost.percent, cost.postgresPercent)
		}
		r.target(costs[0].percent < 1, "%s: one idle route takes %.2f%% of a core (under 1%%)", kind, costs[0].percent)
		some, many := costs[1], costs[2]
		growth := max(many.peakMiB/some.peakMiB, many.connections/some.connections, many.percent/some.percent)
		r.target(growth <= 10*memoryScatter, "%s: ten times the routes cost at most %.1f times as much", kind, growth)
	}
	return r.idlePump()
}

// idlePump shows what it costs on this machine merely to ask as often as relay does.
func (r *rig) idlePump() error {
	url, err := r.newOutbox()
	topic, topicErr := r.newTopic()
	if err := cmp.Or(err, topicErr, backlog{events: 1}.fill(url)); err != nil {
		return err
	}
	running, err := r.startPump(url, topic, "-pause", "50ms")
	if err != nil {
		return err
	}
	defer running.stop()
	if err := r.awaitRecords(running, topic, 1); err != nil {
		return err
	}
	time.Sleep(idleSettling)
	before := cpuSeconds(running.PID())
	time.Sleep(idleLength)
	fmt.Printf("%s every 50 ms: %.2f%% of a core\n", pumpPolling, 100*(cpuSeconds(running.PID())-before)/idleLength.Seconds())
	return nil
}

func (r *rig) idle(kind string, routes int) (cost idleCost, err error) {
	url, err := r.newOutbox()
	topic, topicErr := r.newTopic()
	var sinks []string
	for i := range routes {
		sinks = append(sinks, r.kafkaSink(fmt.Sprint("sink", i), topic))
	}
	s, setupErr := r.newSetup(sourceAt(kind, url), sinks...)
	if err := cmp.Or(err, topicErr, setupErr, backlog{events: 1}.fill(url)); err != nil {
		return cost, err
	}
	running, err := s.start("run", "--listen=off")
	if err != nil {
		return cost, err
	}
	defer running.stop()
	if err := r.awaitRecords(running, topic, routes); err != nil {
		return cost, err
	}
	time.Sleep(idleSettling)
	backends, err := otherBackends(url)
	used := func() (own, postgres float64) {
		for _, pid := range backends {
			postgres += cpuSeconds(pid)
		}
		return cpuSeconds(running.PID()), postgres
	}
	ownBefore, postgresBefore := used()
	time.Sleep(idleLength)
	own, postgres := used()
	return idleCost{peakMiB(running.PID()), float64(len(backends)), 100 * (own - ownBefore) / idleLength.Seconds(), 100 * (postgres - postgresBefore) / idleLength.Seconds()}, err
}

// otherBackends returns the process ids of the database's connections.
func otherBackends(url string) (pids []int, err error) {
	ctx := context.Background()
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return nil, err
	}
	defer conn.Close(ctx)
	err = conn.QueryRow(ctx, "SELECT array_agg(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'relay%'").Scan(&pids)
	return pids, err
}
