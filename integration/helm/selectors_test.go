package helm

import "testing"

func TestSelectorsChooseOnlyTheDaemon(t *testing.T) {
	t.Parallel()
	n := newNamespace(t)
	n.installWithoutHook("relay", "--set", "networkPolicy.enabled=true")
	n.createHook("relay")
	n.installWithoutHook("other")
	selectors := map[string]map[string]string{
		"Service":             get[serviceObject](n, "service/relay").Spec.Selector,
		"PodDisruptionBudget": get[struct{ Spec struct{ Selector selector } }](n, "poddisruptionbudget/relay").Spec.Selector.MatchLabels,
		"NetworkPolicy": get[struct {
			Spec struct{ PodSelector selector }
		}](n, "networkpolicy/relay").Spec.PodSelector.MatchLabels,
	}
	for owner, want := range map[string]bool{deploymentName: true, hookName: false, "deployment/relay-other": false} {
		labels := get[workload](n, owner).Spec.Template.Metadata.Labels
		for kind, wanted := range selectors {
			if got := selects(wanted, labels); got != want || len(labels) == 0 {
				t.Errorf("the %s selects the pods of %s: %t, want %t", kind, owner, got, want)
			}
		}
	}
	if ingress := n.kubectl("get", "networkpolicy/relay", "-o", "jsonpath={.spec.ingress}"); ingress != "" {
		t.Errorf("a NetworkPolicy with no peers allows %s", ingress)
	}
}
