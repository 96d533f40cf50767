package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/backoff"
)

const (
	usualAggregates, usualPayload = 10_000, 256
	steadyRate                    = 1000 // transactions a second, of one event each
)

// backlog is what is in the outbox before a contender starts. Zero means the usual.
type backlog struct{ events, aggregates, perTransaction, payloadBytes int }

// backlogSQL writes payloads of an exact size, about half of each random.
const backlogSQL = `
	DO $$ BEGIN FOR batch IN 0 .. (%[1]d - 1) / %[3]d LOOP
		INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
		SELECT 'flight', 'flight-' || n %% %[2]d, 'FlightBooked', jsonb_build_object('v', n / %[2]d, 'note',
			rpad(%[5]s, %[4]d - 19 - length((n / %[2]d)::text), ' a window seat, please.'))
		FROM generate_series(batch * %[3]d, least(%[1]d, (batch + 1) * %[3]d) - 1) n;
		COMMIT;
	END LOOP; END $$`

func (b backlog) fill(url string) error {
	size := cmp.Or(b.payloadBytes, usualPayload)
	var hashes []string
	for part := range size / 128 {
		hashes = append(hashes, fmt.Sprintf("encode(sha256(int8send(n::bigint << 16 | %d)), 'hex')", part))
	}
	return cmp.Or(
		testbed.Exec(url, fmt.Sprintf(backlogSQL, b.events, cmp.Or(b.aggregates, usualAggregates), cmp.Or(b.perTransaction, 100), size, strings.Join(hashes, " || "))),
		testbed.Exec(url, "VACUUM (FREEZE, ANALYZE) outbox"),
		testbed.Exec(url, "CHECKPOINT"))
}

// liveSQL puts the time of the insert into the payload, where writtenAt finds it.
const liveSQL = `
	INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('flight', $1, 'FlightBooked',
		jsonb_build_object('v', $2::int, 'w', (extract(epoch FROM clock_timestamp()) * 1e6)::bigint, 'note', repeat('x', 213)))`

func writtenAt(payload []byte) (time.Time, bool) {
	_, rest, _ := bytes.Cut(payload, []byte(`"w": `))
	digits, _, _ := bytes.Cut(rest, []byte(","))
	microseconds, err := strconv.ParseInt(string(digits), 10, 64)
	return time.UnixMicro(microseconds), err == nil
}

// application commits one event at a time on each of its connections.
type application struct {
	written atomic.Int64
	cancel  context.CancelFunc
	running sync.WaitGroup
	errs    []error
}

func writeSteadily(url string) *application { return write(url, 1, time.Second/steadyRate) }

// write goes as fast as it can if the interval is zero.
func write(url string, connections int, interval time.Duration) *application {
	ctx, cancel := context.WithCancel(context.Background())
	a := &application{cancel: cancel, errs: make([]error, connections)}
	for i := range connections {
		a.running.Go(func() { a.errs[i] = a.commitUntil(ctx, url, fmt.Sprintf("flight-%d-", i), interval) })
	}
	return a
}

// commitUntil never abandons a statement, whose fate would then be unknown.
func (a *application) commitUntil(ctx context.Context, url, prefix string, interval time.Duration) error {
	conn, err := pgx.Connect(context.Background(), url)
	if err != nil {
		return err
	}
	defer conn.Close(context.Background())
	for n, began := 0, time.Now(); ctx.Err() == nil && (interval == 0 || backoff.Sleep(ctx, time.Until(began.Add(time.Duration(n)*interval)))); n++ {
		if _, err := conn.Exec(context.Background(), liveSQL, prefix+strconv.Itoa(n%usualAggregates), n/usualAggregates); err != nil {
			return err
		}
		a.written.Add(1)
	}
	return nil
}

// stop returns how many events were written.
func (a *application) stop() (int, error) {
	a.cancel()
	a.running.Wait()
	return int(a.written.Load()), cmp.Or(a.errs...)
}
