package testbed

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/relay/relay/internal/testkit"
)

// The services that a package's tests share. Each starts on first use.
var (
	sharedPostgres = share(func() (*Postgres, error) { return StartPostgres() })
	shared18       = share(func() (*Postgres, error) { return StartPostgres18() })
	sharedKafka    = share(StartKafka)
	sharedFake     = share(func() (*Kafka, error) { return StartFakeKafka() })
	sharedSQS      = share(StartSQS)

	closersMutex sync.Mutex
	closers      []func()
)

type closer interface{ Close() }

func share[Service closer](start func() (Service, error)) func() (Service, error) {
	return sync.OnceValues(func() (Service, error) {
		service, err := start()
		if err == nil {
			closersMutex.Lock()
			defer closersMutex.Unlock()
			closers = append(closers, service.Close)
		}
		return service, err
	})
}

// Main is the TestMain of a package that uses services.
func Main(m *testing.M) {
	testkit.IsolateAWS()
	// A daemon under test would otherwise send its spans to the developer's collector.
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "OTEL_") {
			_ = os.Unsetenv(name)
		}
	}
	m.Run()
	for _, closeService := range closers {
		closeService()
	}
}

// Own is Must for a service that ends with the test.
func Own[Service closer](service Service, err error) func(testing.TB) Service {
	return func(t testing.TB) Service {
		t.Helper()
		testkit.Check(t, err)
		t.Cleanup(service.Close)
		return service
	}
}

// SharedPostgres is for tests that do not stop the server.
func SharedPostgres(t testing.TB) *Postgres {
	t.Helper()
	return testkit.Must(sharedPostgres())(t)
}

// OnEachPostgres runs a test on the installed Postgres and on 18. It must not stop the server.
func OnEachPostgres(t *testing.T, test func(*testing.T, *Postgres)) {
	t.Run("installed", func(t *testing.T) { test(t, SharedPostgres(t)) })
	t.Run("18", func(t *testing.T) { test(t, testkit.Must(shared18())(t)) })
}

// OnEachOwnPostgres gives the test a server of each version to itself.
func OnEachOwnPostgres(t *testing.T, test func(*testing.T, *Postgres), settings ...string) {
	t.Run("installed", func(t *testing.T) { test(t, Own(StartPostgres(settings...))(t)) })
	t.Run("18", func(t *testing.T) { test(t, Own(StartPostgres18(settings...))(t)) })
}

// SharedKafka is Apache Kafka, or kfake on a machine without Java and Maven.
func SharedKafka(t testing.TB) *Kafka {
	t.Helper()
	broker, err := sharedKafka()
	if errors.Is(err, testkit.ErrUnavailable) {
		testkit.NoteShortfall(t, "ran on kfake instead of Kafka", err)
		broker, err = sharedFake()
	}
	testkit.Check(t, err)
	return broker
}

// SharedSQS is the emulator.
func SharedSQS(t testing.TB) *SQS {
	t.Helper()
	return testkit.Must(sharedSQS())(t)
}

var (
	namesGiven   atomic.Int64
	notNameChars = regexp.MustCompile(`[^A-Za-z0-9]+`)
)

// Name returns a new name for a topic or a queue.
func Name(t testing.TB) string {
	return fmt.Sprintf("%.50s-", notNameChars.ReplaceAllString(t.Name(), "-")) + strconv.FormatInt(namesGiven.Add(1), 10)
}
