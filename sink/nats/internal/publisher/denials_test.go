package publisher

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
)

func TestDenialEndsOnlyTheWaitForItsOwnSubject(t *testing.T) {
	var d denials
	deny := func(subject string) {
		d.onError(fmt.Errorf("%w: Permissions Violation for Publish to %q", nats.ErrPermissionViolation, subject))
	}
	ctx, release := d.watch(t.Context(), apiPrefix+"STREAM.NAMES")
	defer release()
	deny("$JS.API.STREAM.INFO.events")
	deny("events.all")
	if ctx.Err() != nil {
		t.Fatalf("the wait ended with %v", context.Cause(ctx))
	}
	deny("$JS.hub.API.STREAM.NAMES")
	if err := context.Cause(ctx); !errors.Is(err, errMayNotUseAPI) || !strings.HasSuffix(err.Error(), " at $JS.hub.API.STREAM.NAMES") {
		t.Errorf("the wait ended with %v", err)
	}
}
