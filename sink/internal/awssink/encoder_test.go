package awssink

import (
	"context"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/internal/encodertest"
)

// acceptingAPI stores every entry, which is a message's body.
type acceptingAPI struct{ bodies []string }

func (*acceptingAPI) Limits() relay.CallLimits { return relay.CallLimits{Events: 10, Bytes: 100} }

func (*acceptingAPI) NewEntry(_ *relay.Event, message format.Message) (string, int, error) {
	return string(message.Body), len(message.Body), nil
}

func (a *acceptingAPI) Send(_ context.Context, entries []string) ([]error, error) {
	a.bodies = append(a.bodies, entries...)
	return make([]error, len(entries)), nil
}

func (*acceptingAPI) BlamesEntry(error) bool { return false }

func TestEncoderErrors(t *testing.T) {
	encodertest.Run(t, func(_ *testing.T, encoder format.Encoder) (relay.Writer, func() string) {
		api := &acceptingAPI{}
		return &Writer[string]{API: api, Encoder: encoder}, func() string { return strings.Join(api.bodies, " ") }
	})
}
