// Package testkit has the assertions and waits that all tests share. It starts no service.
package testkit

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/internal/backoff"
)

// ErrUnavailable means that this machine lacks what a service needs.
var ErrUnavailable = errors.New("not available")

// Patience bounds every wait for a condition. It is long because only a failure reaches it.
const Patience = 90 * time.Second

// Check fails the test on an error, or skips it if the machine lacks a service.
func Check(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, ErrUnavailable) {
		NoteShortfall(t, "skipped", err)
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
}

// NoteShortfall leaves a line for `make test` to list. In CI, it fails the test instead.
func NoteShortfall(t testing.TB, what string, cause error) {
	t.Helper()
	if os.Getenv("RELAY_TEST_NO_SKIPS") != "" {
		t.Fatalf("nothing may be skipped in this run, but %v", cause)
	}
	t.Logf("%s: %v", what, cause)
	if list, err := os.OpenFile(os.Getenv("RELAY_TEST_SKIP_LIST"), os.O_APPEND|os.O_WRONLY, 0); err == nil {
		defer list.Close()
		_, _ = fmt.Fprintf(list, "%s %s: %.200v\n", t.Name(), what, cause)
	}
}

// Must is Check for a call with a result: Must(call())(t).
func Must[Value any](value Value, err error) func(testing.TB) Value {
	return func(t testing.TB) Value {
		t.Helper()
		Check(t, err)
		return value
	}
}

// Eventually fails the test unless the condition comes to hold.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	Check(t, Until(func() error {
		if condition() {
			return nil
		}
		return errors.New("gave up waiting until " + what)
	}))
}

// Until polls until check returns nil, and otherwise returns its last error.
func Until(check func() error) error {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		err := check()
		if _, final := errors.AsType[FinalError](err); err == nil || final || !backoff.Sleep(ctx, pause) {
			return err
		}
	}
}

// FinalError makes Until give up at once, as when the process that it waits for has exited.
type FinalError struct{ Err error }

func (e FinalError) Error() string { return e.Err.Error() }

// IsolateAWS leaves this process and its children dummy credentials and no way to reach AWS.
func IsolateAWS() {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			_ = os.Unsetenv(name)
		}
	}
	for name, value := range map[string]string{
		"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true",
		"AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
		// A client that was given no endpoint fails here.
		"AWS_ENDPOINT_URL": "http://127.0.0.1:1",
	} {
		_ = os.Setenv(name, value)
	}
}
