package nats_test

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay/internal/natssubject"
)

// FuzzStoredSubject compares with the server's own code.
func FuzzStoredSubject(f *testing.F) {
	f.Add("a.b.c", "a.*.*", "x.$2.{{wildcard(1)}}")
	f.Add("a.b.c", "a.>", "x.>")
	f.Add("a.b.c", "", "x.>")
	f.Add("a.b.c", "z.>", "x.>")
	f.Add("a.b-c", "a.*", "x.{{split(1,-)}}")
	f.Fuzz(func(t *testing.T, subject, source, destination string) {
		got := natssubject.Stored(subject, &jetstream.SubjectTransformConfig{Source: source, Destination: destination})
		transform, err := server.NewSubjectTransform(source, destination)
		if err != nil || destination == "" || natssubject.Check(subject) != nil {
			return
		}
		want, err := transform.Match(subject)
		if err != nil {
			want = subject
		}
		if !natssubject.Overlap(got, want) {
			t.Errorf("got %q, and the server stores %q", got, want)
		}
	})
}
