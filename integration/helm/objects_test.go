package helm

// These types have the fields of Kubernetes objects that the tests read.

type metadata struct {
	Name, UID string
	Labels    map[string]string
}

type selector struct{ MatchLabels map[string]string }

// workload is a Deployment or a Job.
type workload struct {
	Metadata metadata
	Spec     struct {
		Replicas int
		Template struct {
			Metadata metadata
			Spec     podSpec
		}
	}
	Status struct{ StartTime string }
}

type podSpec struct {
	InitContainers, Containers []container
	Volumes                    []volume
}

type container struct {
	Name  string
	Args  []string
	Env   []struct{ Name, Value string }
	Ports []struct {
		Name          string
		ContainerPort int
	}
	VolumeMounts                  []struct{ Name, MountPath, SubPath string }
	LivenessProbe, ReadinessProbe probe
}

type probe struct{ HTTPGet struct{ Path, Port string } }

type volume struct {
	Name      string
	ConfigMap *struct{ Name string }
	Secret    *struct{ SecretName string }
}

type serviceObject struct {
	Metadata metadata
	Spec     struct {
		Selector map[string]string
		Ports    []struct{ Name string }
	}
}

type configMap struct{ Data map[string]string }

type secret struct{ Data map[string][]byte }

// selects reports whether the labels have every label that is wanted.
func selects(wanted, labels map[string]string) bool {
	for name, value := range wanted {
		if labels[name] != value {
			return false
		}
	}
	return len(wanted) > 0
}
