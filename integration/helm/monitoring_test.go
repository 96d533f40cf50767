package helm

import (
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/internal/testkit"
)

// minimalCRD stores any fields. The Prometheus Operator's own definitions would also validate them.
const minimalCRD = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %[2]s.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: %[1]s, plural: %[2]s}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
`

type alertRules struct {
	Groups []struct {
		Name  string
		Rules []struct {
			Alert, Expr, For    string
			Labels, Annotations map[string]string
		}
	}
}

func TestMonitoringResources(t *testing.T) {
	t.Parallel()
	n := newNamespace(t)
	for _, kind := range []string{"ServiceMonitor", "PrometheusRule"} {
		plural := strings.ToLower(kind) + "s"
		n.kubectl("apply", "-f", n.write("crd.yaml", fmt.Sprintf(minimalCRD, kind, plural)))
		testkit.Check(t, testkit.Until(func() error {
			_, err := n.Run("kubectl", "get", plural)
			return err
		}))
	}
	n.installWithoutHook("orders", "--values", n.write("monitoring.yaml", printed(t, "serviceMonitor:")))

	source := testkit.Must(os.ReadFile("../../configs/prometheus/alerts.yml"))(t)
	var want alertRules
	testkit.Check(t, yaml.Unmarshal(source, &want))
	if got := get[struct{ Spec alertRules }](n, "prometheusrule/relay-orders").Spec; len(want.Groups) == 0 || !reflect.DeepEqual(got, want) {
		t.Errorf("the chart's alert rules differ. Run: cp configs/prometheus/alerts.yml %s/files/", chart)
	}

	monitor := get[struct {
		Metadata metadata
		Spec     struct {
			Selector  selector
			Endpoints []struct {
				Port        string
				Relabelings []struct{ TargetLabel, Replacement string }
			}
		}
	}](n, "servicemonitor/relay-orders")
	service := get[serviceObject](n, "service/relay-orders")
	endpoint := monitor.Spec.Endpoints[0]
	if monitor.Metadata.Labels["release"] != "prometheus" || !selects(monitor.Spec.Selector.MatchLabels, service.Metadata.Labels) || endpoint.Port != service.Spec.Ports[0].Name {
		t.Errorf("Prometheus would not scrape the Service %+v with %+v", service, monitor)
	}
	jobs := regexp.MustCompile(`job=~"(.*?)"`).FindSubmatch(source)[1]
	if job := endpoint.Relabelings[0]; job.TargetLabel != "job" || !regexp.MustCompile("^(?:"+string(jobs)+")$").MatchString(job.Replacement) {
		t.Errorf("the alert rules expect the job %s, and the ServiceMonitor sets %+v", jobs, job)
	}

	ingress := n.kubectl("get", "networkpolicy/relay-orders", "-o", "jsonpath={.spec.ingress}")
	if want := `[{"from":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}],"ports":[{"port":"http","protocol":"TCP"}]}]`; ingress != want {
		t.Errorf("the NetworkPolicy allows %s, want %s", ingress, want)
	}
}
