package sinkdriver

import (
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/sink/sinktest"
)

// Reader makes a Subject.Read of a test server's.
func Reader(read func() ([]testbed.Message, error)) func() ([]sinktest.Message, error) {
	return func() (messages []sinktest.Message, _ error) {
		stored, err := read()
		for _, message := range stored {
			messages = append(messages, sinktest.Message(message))
		}
		return messages, err
	}
}

// Conformance runs the public suite, and one rule that only the built-in sinks must keep.
func Conformance(t *testing.T, newSubject func(*testing.T) sinktest.Subject) {
	sinktest.Run(t, newSubject)
	t.Run("TimeoutNeedsNoNewWriter", func(t *testing.T) {
		subject := newSubject(t)
		driver, events := Connect(t, subject.Sink), Events("a", "a", "a")
		if !driver.Limits().Serial {
			events = events[:2]
		}
		driver.Expect("accepted", events[0])
		defer subject.Hang()()
		driver.Timeout = 200 * time.Millisecond
		driver.Expect("retry", events[1:]...)
		driver.Expect("retry", events[1:]...)
	})
}
