package state

import (
	"encoding/json"
	"fmt"

	"github.com/relay/relay"
)

const pendingVersion = 1

// pending is the stored form of Checkpoint.Pending.
type pending struct {
	Version    int      `json:"version"`
	Token      string   `json:"token"`
	Position   string   `json:"position"`
	Settled    []byte   `json:"settled"`
	LastParked uint64   `json:"last_parked"`
	Unpark     []uint64 `json:"unpark,omitempty"`
}

// EncodePending packs the write that is due if the sink commits the transaction with this token.
func EncodePending(token string, next relay.Checkpoint, unpark []uint64) []byte {
	data, _ := json.Marshal(pending{pendingVersion, token, string(next.Position), relay.EncodeMarks(next.Settled), next.LastParked, unpark}) // It has no type that can fail.
	return data
}

// DecodePending reverses EncodePending for a checkpoint that has something Pending.
func DecodePending(c relay.Checkpoint) (token string, next relay.Checkpoint, unpark []uint64, err error) {
	var stored pending
	if err = json.Unmarshal(c.Pending, &stored); err == nil && stored.Version != pendingVersion {
		err = fmt.Errorf("it has format %d", stored.Version)
	}
	if err == nil {
		c.Settled, err = relay.DecodeMarks(stored.Settled)
	}
	if err != nil {
		return "", relay.Checkpoint{}, nil, relay.Misconfigured.Wrap(fmt.Errorf("cannot use the pending checkpoint: %w; upgrade relay, or see what `relay checkpoint reset ROUTE --to earliest` would send again", err))
	}
	c.Position, c.LastParked, c.Pending = relay.Position(stored.Position), stored.LastParked, nil
	return stored.Token, c, stored.Unpark, nil
}
