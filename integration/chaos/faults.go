package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/relay/relay/integration/testbed"
)

func (w *world) lanes() []lane {
	lanes := []lane{
		{"survivor", 10 * time.Second, []fault{w.survivor.freeze(), w.freezeInWrite(w.survivor)}},
		{"victim", 4 * time.Second, []fault{w.victim.kill(), w.victim.kill(), w.victim.freeze(), w.freezeInWrite(w.victim)}},
		{"Postgres", 20 * time.Second, []fault{{"Postgres crash", nil, w.crashPostgres}, {"Postgres failover", w.readyToFailOver, w.failOver}}},
		{"Kafka", 20 * time.Second, []fault{{"loss of a partition's leader", w.kafka.InSync, w.loseLeader}}},
		{"DynamoDB", 20 * time.Second, []fault{{"shard rollover", nil, w.rollShard}}},
	}
	lanes = append(lanes, w.operatorLanes()...)
	for _, i := range []*instance{w.survivor, w.victim} {
		lanes = append(lanes,
			lane{i.name + "'s config", 12 * time.Second, i.reloads()},
			lane{i.name + " to Postgres", 7 * time.Second, networkFaults(i.postgres)},
			lane{i.name + " to DynamoDB", 7 * time.Second, networkFaults(i.dynamo)},
			lane{i.name + " to Kafka", 6 * time.Second, networkFaults(i.kafka, i.kafka, i.kafka[:1], i.kafka[1:2], i.kafka[2:])})
	}
	return lanes
}

func (i *instance) kill() fault {
	return fault{"SIGKILL", i.leading, func(ctx context.Context, b blow) error {
		i.stop(syscall.SIGKILL)
		return cmp.Or(sleep(ctx, b.lasting/2), i.start())
	}}
}

func (i *instance) freeze() fault {
	return fault{"SIGSTOP", i.leading, func(ctx context.Context, b blow) error {
		i.signal(syscall.SIGSTOP)
		defer i.signal(syscall.SIGCONT)
		return sleep(ctx, b.lasting)
	}}
}

// freezeInWrite stops a leader when a state write has reached Postgres in part. Its locks must go while it is still frozen.
func (w *world) freezeInWrite(i *instance) fault {
	leads := func() error {
		for _, pipeline := range []string{poll, wal} {
			if led, _ := testbed.Metric(i.port, "relay_leader", `route="`+pipeline+"/"); led > 0 {
				return nil
			}
		}
		return fmt.Errorf("the %s leads no Postgres route", i.name)
	}
	return fault{"SIGSTOP in a write", leads, func(ctx context.Context, b blow) error {
		defer i.links[0].Resume()
		defer i.links[1].Resume()
		select {
		case <-i.links[0].StallAt(testbed.MidStateWrite):
		case <-i.links[1].StallAt(testbed.MidStateWrite):
		case <-time.After(longestFault):
			w.journal.note("the %s wrote no state, so it is not frozen", i.name)
			return nil
		}
		i.signal(syscall.SIGSTOP)
		defer i.signal(syscall.SIGCONT)
		frozen := time.Now()
		if err := sleep(ctx, max(lease, b.lasting)); err != nil {
			return err
		}
		return await(ctx, "the frozen "+i.name+" holds no lock", func() error {
			locks, err := ask[int](ctx, w, fmt.Sprintf(`SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
				WHERE relation = 'relay.routes'::regclass AND xact_start < to_timestamp(%d)`, frozen.Unix()+1))
			if err == nil && locks > 0 {
				err = fmt.Errorf("%d are left", locks)
			}
			return err
		})
	}}
}

func (i *instance) reloads() []fault {
	after := func(current string, values []string) string {
		return values[(slices.Index(values, current)+1)%len(values)]
	}
	return []fault{
		{"reload in place", nil, func(context.Context, blow) error {
			return i.reload(func(s *settings) { s.buffer = after(s.buffer, buffers) })
		}},
		{"reload that restarts routes", nil, func(context.Context, blow) error {
			return i.reload(func(s *settings) { s.compression = after(s.compression, compressions) })
		}},
	}
}

func (w *world) crashPostgres(ctx context.Context, b blow) error {
	w.postgres.Primary().Crash()
	return cmp.Or(sleep(ctx, b.lasting/4), w.postgres.Primary().Start())
}

func (w *world) readyToFailOver() error {
	if err := w.switchIsOver(); err != nil {
		return err
	}
	return w.postgres.ReadyToFailOver(slots)
}

// failOver looks again, since a switch of source may have begun since the fault was ready.
func (w *world) failOver(ctx context.Context, _ blow) error {
	w.slotChanges.Lock()
	defer w.slotChanges.Unlock()
	for w.readyToFailOver() != nil {
		if err := sleep(ctx, lookEvery); err != nil {
			return err
		}
	}
	defer w.failedOver.Store(true)
	return w.postgres.FailOver()
}

// loseLeader kills a broker. Once it is back and in sync, its partitions move a second time.
func (w *world) loseLeader(ctx context.Context, b blow) error {
	var id int
	err := await(ctx, "a partition has a leader", func() (err error) {
		id, err = w.kafka.Leader(routes[b.choice%len(routes)].topic(), int32(b.choice/len(routes)%partitions))
		return err
	})
	if err != nil {
		return err
	}
	w.journal.note("Kafka: killing broker %d", id)
	w.kafka.Brokers[id].Crash()
	if err := cmp.Or(sleep(ctx, b.lasting), w.kafka.Brokers[id].Start()); err != nil {
		return err
	}
	if err := await(ctx, "the brokers are in sync", w.kafka.InSync); err != nil {
		return err
	}
	return await(ctx, "the partitions have their first leaders", w.kafka.RestoreLeaders)
}

// rollShard may keep the child out of the next listings.
func (w *world) rollShard(_ context.Context, b blow) error {
	w.stream.Roll(w.stream.Open()[b.choice%shards], b.choice/shards%3)
	return nil
}

// networkFaults each strike one of the sets of links.
func networkFaults(sets ...[]*testbed.Proxy) []fault {
	on := func(kind string, begin func(*testbed.Proxy, blow)) fault {
		return fault{kind, nil, func(ctx context.Context, b blow) error {
			for _, proxy := range sets[b.choice%len(sets)] {
				begin(proxy, b)
				defer proxy.Set(testbed.Healthy)
				defer proxy.SetDelay(latency)
			}
			return sleep(ctx, b.lasting)
		}}
	}
	set := func(to testbed.Fault) func(*testbed.Proxy, blow) {
		return func(proxy *testbed.Proxy, _ blow) { proxy.Set(to) }
	}
	return []fault{
		on("black hole", set(testbed.Silent)),
		on("lost requests", set(testbed.LosingRequests)),
		on("lost replies", set(testbed.LosingReplies)),
		on("reset connections", set(testbed.Refusing)),
		// The longest delay lands a request after its sender's lease has run out.
		on("slow link", func(proxy *testbed.Proxy, b blow) {
			proxy.SetDelay([]time.Duration{100 * time.Millisecond, 500 * time.Millisecond, 3 * time.Second}[b.choice%3])
		}),
	}
}
