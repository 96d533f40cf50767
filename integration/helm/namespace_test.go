package helm

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

const (
	chart      = "deploy/helm/relay"
	valuesFile = "relay-values.yaml"
)

// namespace is one test's own, and enforces the restricted Pod Security level.
// Its working directory has the chart and the guide's values file.
type namespace struct {
	testbed.KubernetesClient
	name, dir string
	t         *testing.T
}

// The API server refuses pods without a default ServiceAccount, and no controller runs that would create one.
const namespaceManifest = `
apiVersion: v1
kind: Namespace
metadata: {name: %s, labels: {pod-security.kubernetes.io/enforce: restricted}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: default}
`

func newNamespace(t *testing.T) *namespace {
	n := &namespace{name: strings.ToLower(testbed.Name(t)), dir: t.TempDir(), t: t}
	n.KubernetesClient = testkit.Must(testbed.SharedKubernetes(t).Client(n.dir, n.name))(t)
	testkit.Check(t, os.CopyFS(filepath.Join(n.dir, chart), os.DirFS("../../"+chart)))
	n.write(valuesFile, printed(t, "config: |"))
	n.kubectl("create", "-f", n.write("namespace.yaml", fmt.Sprintf(namespaceManifest, n.name)))
	return n
}

// write puts a file in the working directory, and returns its name.
func (n *namespace) write(name, text string) string {
	n.t.Helper()
	testkit.Check(n.t, os.WriteFile(filepath.Join(n.dir, name), []byte(text), 0o600))
	return name
}

func (n *namespace) kubectl(arguments ...string) string {
	n.t.Helper()
	return testkit.Must(n.Run("kubectl", arguments...))(n.t)
}

// installWithoutHook installs the chart with the guide's values and further flags.
func (n *namespace) installWithoutHook(release string, flags ...string) {
	n.t.Helper()
	testkit.Must(n.Run("helm", append([]string{"install", release, chart, "--no-hooks", "--values", valuesFile}, flags...)...))(n.t)
}

// createHook creates the resources that installWithoutHook left out.
func (n *namespace) createHook(release string) {
	n.t.Helper()
	n.kubectl("create", "-f", n.write("hook.yaml", testkit.Must(n.Run("helm", "get", "hooks", release))(n.t)))
}

// get reads "kind/name" from the API server. It returns the zero value if the object does not exist.
func get[Object any](n *namespace, name string) (object Object) {
	n.t.Helper()
	if text := n.kubectl("get", name, "--ignore-not-found", "-o", "json"); text != "" {
		testkit.Check(n.t, json.Unmarshal([]byte(text), &object))
	}
	return object
}

// podOf returns the manifest of the pod that a controller would create for a Deployment or a Job.
func (n *namespace) podOf(owner string) string {
	n.t.Helper()
	spec := n.kubectl("get", owner, "-o", "jsonpath={.spec.template.spec}")
	return `{"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "relay-"}, "spec": ` + spec + "}"
}

// admit asks the API server whether it would create the pod.
func (n *namespace) admit(pod string) error {
	_, err := n.Run("kubectl", "create", "--dry-run=server", "-f", n.write("pod.json", pod))
	return err
}
