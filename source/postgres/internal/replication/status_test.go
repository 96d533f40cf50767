package replication

import (
	"errors"
	"net"
	"testing"
	"time"

	"github.com/relay/relay/internal/panics"
)

func TestPanicOnTheStatusTimerFailsTheNextRead(t *testing.T) {
	client, _ := net.Pipe()
	// A ticker panics at an interval of zero.
	s := &Stream{conn: client, options: Options{StatusEvery: 0, Silence: time.Hour}, buffer: make([]byte, bufferSize)}
	s.runStatusTimer()
	if err := s.Fill(t.Context(), time.Hour, 0); !errors.Is(err, panics.ErrPanic) {
		t.Error(err)
	}
}
