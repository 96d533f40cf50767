// Package helm tests the chart in deploy/helm/relay against a real API server. No kubelet runs, so the tests start
// the containers' commands themselves.
package helm

import (
	"testing"

	"github.com/relay/relay/integration/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }
