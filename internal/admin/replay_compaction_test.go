package admin

import (
	"testing"

	"github.com/relay/relay/internal/route"
	"github.com/relay/relay/internal/spec"
)

func TestAnUnknownSourceMayBeTheReplayedOne(t *testing.T) {
	for _, unknown := range []bool{false, true} {
		owner := spec.Pipeline{StoreID: "a", Routes: []route.Config{{Name: "a/s"}}, SourceUnknown: unknown}
		other := spec.Pipeline{StoreID: "b", Routes: []route.Config{{Name: "b/s"}}, SourceUnknown: unknown}
		client := &Client{config: spec.Config{Pipelines: []spec.Pipeline{owner, other}}}
		if others := client.otherRoutes(owner, owner.Routes[0]); len(others) != 1 || others[0].sameSource != unknown {
			t.Errorf("with SourceUnknown %t: %+v", unknown, others)
		}
	}
}
