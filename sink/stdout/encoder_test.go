package stdout

import (
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/sink/internal/encodertest"
)

func TestEncoderErrors(t *testing.T) {
	encodertest.Run(t, func(_ *testing.T, encoder format.Encoder) (relay.Writer, func() string) {
		var output strings.Builder
		stored := func() string { return strings.Join(strings.Fields(output.String()), " ") }
		return &writer{sink: &sink{output: &output, writing: make(chan struct{}, 1)}, encoder: encoder}, stored
	})
}
