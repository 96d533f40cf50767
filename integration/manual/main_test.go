package manual

import (
	"fmt"
	"os"
	"os/exec"
	"sync"
	"testing"

	"github.com/relay/relay/integration/testbed"
)

var programsDir string

// buildPrograms returns a folder that has relay and sandbox.
var buildPrograms = sync.OnceValues(func() (_ string, err error) {
	if programsDir, err = os.MkdirTemp("", "relay-manual-"); err != nil {
		return "", err
	}
	if output, err := exec.Command("go", "build", "-o", programsDir, "../sandbox").CombinedOutput(); err != nil {
		return "", fmt.Errorf("building the sandbox: %w\n%s", err, output)
	}
	_, err = testbed.BuildRelay(programsDir)
	return programsDir, err
})

func TestMain(m *testing.M) {
	testbed.Main(m)
	_ = os.RemoveAll(programsDir)
}
