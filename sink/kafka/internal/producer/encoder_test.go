package producer

import (
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/internal/encodertest"
)

func TestEncoderErrors(t *testing.T) {
	encodertest.Run(t, func(t *testing.T, encoder format.Encoder) (relay.Writer, func() string) {
		c := connect(t, relay.WriteOptions{})
		c.encoder = encoder
		return c.writer, c.broker.stored
	})
}
