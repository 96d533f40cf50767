package replication

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"
)

func TestAwaitEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _ := net.Pipe()
		defer client.Close()
		s := &Stream{conn: client, options: Options{Silence: 2 * time.Hour}, buffer: make([]byte, bufferSize)}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		began := time.Now()
		if err := s.Await(ctx, time.Hour); !errors.Is(err, context.DeadlineExceeded) || time.Since(began) != time.Second {
			t.Errorf("got %v after %s", err, time.Since(began))
		}
	})
}

// FuzzStream feeds a stream any bytes, which must end in an error and never in a panic or a frame past the limit.
func FuzzStream(f *testing.F) {
	const header = "w" + "01234567" + "01234567" + "01234567"
	f.Add([]byte("W\x00\x00\x00\x07\x00\x00\x00d\x00\x00\x00\x16k0123456701234567\x00d\x00\x00\x00\x1e" + header + "B"))
	f.Add([]byte("d\x00\x00\x10\x00" + header + "I\x00\x00\x00\x01N\x00\x01t\x7f\xff\xff\xff"))
	f.Add([]byte("N\x00\x00\x00\x0cC55000\x00\x00E\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		client, server := net.Pipe()
		defer client.Close()
		go func() {
			_, _ = server.Write(data)
			_ = server.Close()
		}()
		s := &Stream{conn: client, options: Options{Silence: time.Minute, Largest: 64, Warn: func(string) {}}, buffer: make([]byte, bufferSize)}
		for {
			frame, found, err := s.Next(t.Context())
			if err == nil && !found {
				err = s.Fill(t.Context(), time.Second, 0)
			}
			if err == io.EOF { //nolint:errorlint // The route takes exactly this error for the end of the source.
				t.Fatal("a bare EOF")
			}
			if len(frame.Data) > len(data) {
				t.Fatalf("%d bytes came of %d", len(frame.Data), len(data))
			}
			if err != nil {
				return
			}
		}
	})
}
