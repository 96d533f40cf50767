package dynamostore

import (
	"reflect"
	"testing"

	"github.com/relay/relay"
)

func FuzzUnpack(f *testing.F) {
	f.Add(pack(relay.Checkpoint{Position: `{"id":"shardId-1","after":"7"}`, Settled: []relay.Mark{{Major: 7, Minor: 1}}, Generation: 1}))
	f.Fuzz(func(t *testing.T, data []byte) {
		_ = unpack(data, &relay.Checkpoint{})
		want := relay.Checkpoint{Position: relay.Position(data), Pending: append([]byte("p"), data...)}
		var got relay.Checkpoint
		if err := unpack(pack(want), &got); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q came back as %q, %v", data, got.Position, err)
		}
	})
}
