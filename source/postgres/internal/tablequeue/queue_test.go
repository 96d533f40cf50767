package tablequeue

import (
	"encoding/json"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/panics"
	"github.com/relay/relay/source/postgres/internal/pgquery"
	"github.com/relay/relay/source/postgres/internal/positions"
)

func TestCostlyPollsArePaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const complete = "1:1:"
		for _, c := range []struct {
			took, rest time.Duration
			keys       []string
			listed     string
		}{
			{time.Millisecond, 0, []string{"1"}, complete},
			{time.Millisecond, shortestPause, nil, complete},
			{200 * time.Millisecond, 600 * time.Millisecond, []string{"1"}, complete},
			{10 * time.Second, 5 * time.Second, nil, complete},
			{200 * time.Millisecond, 0, []string{"1"}, ""},
		} {
			r := &reader{interval: time.Second, keys: c.keys, listed: c.listed}
			if r.pace(c.took); time.Until(r.listAt) != c.rest {
				t.Errorf("%+v: rests for %s", c, time.Until(r.listAt))
			}
		}
	})
}

func FuzzPosition(f *testing.F) {
	seed, _ := json.Marshal(position{Header: positions.New(Kind), Page: 3, Listed: "5:9:7"})
	f.Add(string(seed))
	f.Fuzz(func(t *testing.T, text string) {
		at, err := parsePosition(relay.Position(text))
		if err != nil {
			return
		}
		if again, err := parsePosition(at.encode()); err != nil || again != at {
			t.Fatalf("%+v came back as %+v: %v", at, again, err)
		}
	})
}

func FuzzKeys(f *testing.F) {
	f.Add(`a","b\`, "NULL")
	f.Add("0000016e1b2c3d4e-0242ac1100020000", "")
	f.Fuzz(func(t *testing.T, first, second string) {
		rank(first)
		var got []string
		keys := []string{first, second}
		err := pgtype.NewMap().Scan(pgtype.TextArrayOID, pgtype.TextFormatCode, []byte(pgquery.Array(keys)), &got)
		if utf8.ValidString(first) && utf8.ValidString(second) && (err != nil || !slices.Equal(got, keys)) {
			t.Errorf("%s reads as %q: %v", pgquery.Array(keys), got, err)
		}
	})
}

func TestPanicOnTheRemoverFailsOnlyItsReader(t *testing.T) {
	var failure error
	// It has no table, so removing a row panics.
	r := &remover{reader: &reader{}, wake: make(chan struct{}, 1), stopped: make(chan struct{})}
	r.reader.options.Fail = func(err error) { failure = err }
	settled := relay.Mark{Major: 1, Minor: 1}
	r.reader.ledger = &ledger{entries: []entry{{key: "1", mark: settled}}}
	r.Commit(relay.Committed{Settled: []relay.Mark{settled}})
	if r.run(t.Context()); !errors.Is(failure, panics.ErrPanic) {
		t.Error(failure)
	}
}
