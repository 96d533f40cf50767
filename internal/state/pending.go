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
	data, _ := json.Marshal(pending{ // Strings and numbers always encode.
		Version: pendingVersion, Token: token, Unpark: unpark,
		Position: string(next.Position), Settled: relay.EncodeMarks(next.Settled), LastParked: next.LastParked,
	})
	return data
}

// DecodePending reverses EncodePending for a checkpoint that has something Pending.
func DecodePending(current relay.Checkpoint) (token string, next relay.Checkpoint, unpark []uint64, err error) {
	next = current
	var stored pending
	err = json.Unmarshal(current.Pending, &stored)
	if err == nil && stored.Version != pendingVersion {
		err = fmt.Errorf("it has format %d", stored.Version)
	}
	if err == nil {
		next.Settled, err = relay.DecodeMarks(stored.Settled)
	}
	if err != nil {
		return "", relay.Checkpoint{}, nil, Unusable("pending checkpoint", err)
	}
	next.Position = relay.Position(stored.Position)
	next.LastParked = stored.LastParked
	next.Pending = nil
	return stored.Token, next, stored.Unpark, nil
}

// Unusable is the error for a checkpoint that was read and cannot be decoded.
func Unusable(what string, cause error) error {
	return relay.Misconfigured.Wrap(fmt.Errorf("cannot use the %s: %w; "+
		"upgrade relay, or see what `relay checkpoint reset ROUTE --to earliest` would send again", what, cause))
}
