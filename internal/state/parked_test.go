package state_test

import (
	"errors"
	"reflect"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/state"
)

func FuzzParkedEventComesBackWhole(f *testing.F) {
	f.Add("a\x00\n", []byte("\n\xff"), int64(1))
	f.Add("", []byte{}, int64(-1<<40))
	f.Fuzz(func(t *testing.T, text string, payload []byte, seconds int64) {
		damaged := relay.ParkedEvent{Summary: payload, Body: payload}
		_, _ = state.Describe(damaged)
		_, _ = state.Event(damaged)
		_, _, _, _ = state.DecodePending(relay.Checkpoint{Pending: payload})
		if !utf8.ValidString(text) {
			return
		}
		for _, payload := range [][]byte{append([]byte{}, payload...), nil} {
			event := &relay.Event{
				ID: text, AggregateType: text, AggregateID: text, Type: text, Sequence: text, Time: time.Unix(seconds, 5).UTC(),
				Headers: []relay.Header{{Name: text, Value: text}}, Payload: payload, Fault: &relay.Fault{Err: errors.New("a defect"), Ref: "7"},
			}
			parked := state.NewParked(1, event, text, time.Unix(1, 0))
			summary, summaryErr := state.Describe(parked)
			if back, err := state.Event(parked); err != nil || summaryErr != nil || !reflect.DeepEqual(back, event) || summary.Size != len(parked.Body) {
				t.Fatalf("%+v came back as %+v: %v, %v", event, back, err, summaryErr)
			}
		}
	})
}
