package publisher

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/relay/relay/internal/natssubject"
)

// FuzzSubject checks that a subject which passes is one word of the protocol, and is recognised in the server's denial.
func FuzzSubject(f *testing.F) {
	for _, seed := range []string{"a.b", "", "a b", "$JS.API.INFO", `a"b\`, "a\r\nPING", "é.>"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, subject string) {
		var d denials
		d.onError(fmt.Errorf("%w: %s", nats.ErrPermissionViolation, subject))
		if natssubject.Check(subject) != nil {
			return
		}
		if strings.ContainsAny(subject, " \t\r\n\x00*>") || strings.HasPrefix(subject, "$") || strings.HasPrefix(subject, "_INBOX") {
			t.Fatalf("%q passed", subject)
		}
		ctx, release := d.watch(t.Context(), subject)
		defer release()
		if d.onError(fmt.Errorf("%w: Permissions Violation for Publish to %q", nats.ErrPermissionViolation, subject)); !errors.Is(context.Cause(ctx), errMayNotPublish) {
			t.Errorf("the denial of %q gave %v", subject, context.Cause(ctx))
		}
	})
}
