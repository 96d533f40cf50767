package helm

import (
	"strconv"
	"strings"
	"testing"

	"github.com/relay/relay/internal/testkit"
)

func TestBadValuesAreRefused(t *testing.T) {
	t.Parallel()
	n := newNamespace(t)
	for values, want := range map[string]string{
		`image: {repository: ""}`:                              "Set image.repository",
		`image: {tag: ""}`:                                     "Set image.tag",
		`image: {tag: 1.10}`:                                   "/image/tag",
		`config: ""`:                                           "Set config",
		`config: {pipelines: {}}`:                              "want string",
		`replicaCount: 3`:                                      "replicaCount",
		`serviceMonitor: {enable: true}`:                       "'enable'",
		`secrets: {database: {initSecret: owner}}`:             "'initSecret'",
		`secrets: {My_Secret: {secretName: mine}}`:             "My_Secret",
		`secrets: {kafka: {secretName: relay-database-owner}}`: "would give the daemon",
		`podLabels: {app.kubernetes.io/name: other}`:           "app.kubernetes.io/name",
		`networkPolicy: {from: [{podSelector: {app: a}}]}`:     "'app'",
	} {
		_, err := n.Run("helm", "template", chart, "--values", valuesFile, "--values", n.write("bad.yaml", values))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: want an error with %q, got %v", values, want, err)
		}
	}
}

func TestConfigIsNotChanged(t *testing.T) {
	t.Parallel()
	n := newNamespace(t)
	for i, config := range []string{
		"---\n# {{ .Release.Name }} ü\nmax: 1000000\non: no\ntopic: \"{aggregate_type}\"\nurl: ${file:/a}${B:-c}\n\n\n",
		"  indented: 010 \r\n\ttab: 'no line end'",
	} {
		name := "relay" + strconv.Itoa(i)
		n.installWithoutHook(name, "--set-file", "config="+n.write("relay.yaml", config))
		n.createHook(name)
		for _, object := range []string{name, name + "-init"} {
			if got := get[configMap](n, "configmap/"+object).Data["relay.yaml"]; got != config {
				t.Errorf("%s has %q, want %q", object, got, config)
			}
		}
	}
}

// The releases share a namespace, so the API server also refuses names that collide.
func TestOddReleaseNames(t *testing.T) {
	t.Parallel()
	n := newNamespace(t)
	longest := strings.Repeat("a", 52)
	for _, name := range []string{longest + "1", longest + "2", "123", "a.b", "a-b"} {
		n.installWithoutHook(name)
		n.createHook(name)
	}
}

const podValues = `
imagePullSecrets: [{name: registry}]
env: [{name: AWS_REGION, value: eu-west-1}]
serviceAccountName: daemon-account
podLabels: {team: flights}
podAnnotations: {note: daemon-note}
nodeSelector: {pool: general}
tolerations: [{key: dedicated, operator: Exists, effect: NoExecute, tolerationSeconds: 1000000}]
affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]}}}
priorityClassName: important
init: {serviceAccountName: init-account, podAnnotations: {note: init-note}, activeDeadlineSeconds: 1000000}
secrets: null
`

func TestPodValuesReachThePods(t *testing.T) {
	t.Parallel()
	n := newNamespace(t)
	n.installWithoutHook("relay", "--values", n.write("pod.yaml", podValues))
	n.createHook("relay")
	for owner, component := range map[string]string{deploymentName: "daemon", hookName: "init"} {
		template := n.kubectl("get", owner, "-o", "jsonpath={.spec.template}")
		for _, want := range []string{"registry", "eu-west-1", "flights", "general", "dedicated", "zone", "important", component + "-account", component + "-note"} {
			if !strings.Contains(template, `"`+want+`"`) {
				t.Errorf("%s lacks %q: %s", owner, want, template)
			}
		}
	}
}

func TestPodSecurityIsEnforced(t *testing.T) {
	t.Parallel()
	n := newNamespace(t)
	n.installWithoutHook("relay")
	pod := n.podOf(deploymentName)
	testkit.Check(t, n.admit(pod))
	err := n.admit(strings.Replace(pod, `"allowPrivilegeEscalation":false`, `"privileged":true`, 1))
	if err == nil || !strings.Contains(err.Error(), `violates PodSecurity "restricted`) {
		t.Errorf("Pod Security did not refuse a privileged pod: %v", err)
	}
}
