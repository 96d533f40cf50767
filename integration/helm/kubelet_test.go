package helm

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

// kubelet stands in for the kubelet and the Job controller. It runs the real binary in place of the image.
type kubelet struct {
	*namespace
	binary string
}

// runningContainer is a container's process. Its volumes are folders under root, and its port is on loopback.
type runningContainer struct {
	*testbed.Command
	namespace *namespace
	spec      container
	volumes   []volume
	root      string
	port      int
}

func (k kubelet) start(pod podSpec, spec container) *runningContainer {
	k.t.Helper()
	c := &runningContainer{namespace: k.namespace, spec: spec, volumes: pod.Volumes, root: k.t.TempDir(), port: testbed.FreePort()}
	c.updateVolumes()
	line := []string{"-i", "AWS_EC2_METADATA_DISABLED=true"}
	for _, variable := range spec.Env {
		line = append(line, variable.Name+"="+variable.Value)
	}
	line = append(line, k.binary)
	for i, argument := range spec.Args {
		if i > 0 && spec.Args[i-1] == "--listen" {
			if want := fmt.Sprintf(":%d", spec.Ports[0].ContainerPort); argument != want {
				k.t.Fatalf("relay listens on %s, but probes go to %s", argument, want)
			}
			argument = testbed.Loopback(c.port)
		}
		line = append(line, c.underRoot(argument))
	}
	c.Command = testkit.Must(testbed.StartCommand(c.root, "env", line...))(k.t)
	k.t.Cleanup(func() { c.Stop(syscall.SIGKILL) })
	return c
}

// underRoot moves the absolute path of an argument, or of each ${file:PATH}, into the container's folder.
func (c *runningContainer) underRoot(text string) string {
	if filepath.IsAbs(text) {
		return c.root + text
	}
	return strings.ReplaceAll(text, "${file:/", "${file:"+c.root+"/")
}

// updateVolumes writes what the ConfigMaps and Secrets have now. As in Kubernetes, each file is replaced atomically.
func (c *runningContainer) updateVolumes() {
	t := c.namespace.t
	t.Helper()
	for _, mount := range c.spec.VolumeMounts {
		if mount.SubPath != "" {
			t.Fatalf("%s has a subPath, so Kubernetes would never update it", mount.MountPath)
		}
		dir := filepath.Join(c.root, mount.MountPath)
		testkit.Check(t, os.MkdirAll(dir, 0o755))
		for name, text := range c.files(c.volumes[slices.IndexFunc(c.volumes, func(v volume) bool { return v.Name == mount.Name })]) {
			testkit.Check(t, os.WriteFile(filepath.Join(dir, "..new"), []byte(text), 0o644))
			testkit.Check(t, os.Rename(filepath.Join(dir, "..new"), filepath.Join(dir, name)))
		}
	}
}

func (c *runningContainer) files(v volume) map[string]string {
	files := map[string]string{}
	switch {
	case v.ConfigMap != nil:
		for name, text := range get[configMap](c.namespace, "configmap/"+v.ConfigMap.Name).Data {
			files[name] = c.underRoot(text)
		}
	case v.Secret != nil:
		for name, content := range get[secret](c.namespace, "secret/"+v.Secret.SecretName).Data {
			files[name] = string(content)
		}
	default:
		return nil
	}
	if len(files) == 0 {
		c.namespace.t.Fatalf("the ConfigMap or Secret of the volume %s does not exist, so the pod would never start", v.Name)
	}
	return files
}

// awaitProbe returns once the probe passes, or once it fails with a reply.
func (c *runningContainer) awaitProbe(p probe, pass bool) {
	t := c.namespace.t
	t.Helper()
	if p.HTTPGet.Port != c.spec.Ports[0].Name {
		t.Fatalf("the probe uses the port %q, which the container does not have", p.HTTPGet.Port)
	}
	testkit.Check(t, c.Await(func() error {
		status, body, err := testbed.Get(c.port, p.HTTPGet.Path)
		if err == nil && (status == http.StatusOK) != pass {
			err = fmt.Errorf("%s: %d %s", p.HTTPGet.Path, status, body)
		}
		return err
	}))
}

// startReplicas starts the pods of a Deployment.
func (k kubelet) startReplicas(name string) (replicas []*runningContainer) {
	k.t.Helper()
	testkit.Check(k.t, k.admit(k.podOf(name)))
	deployment := get[workload](k.namespace, name).Spec
	for range deployment.Replicas {
		replicas = append(replicas, k.start(deployment.Template.Spec, deployment.Template.Spec.Containers[0]))
	}
	return replicas
}

// helm runs a shell command that calls helm, and runs the hook's Job when it appears.
// It returns what the Job's containers and helm wrote, and whether helm succeeded.
func (k kubelet) helm(script, jobName string) (log string, succeeded bool) {
	k.t.Helper()
	helm := testkit.Must(k.Start("sh", "-c", "exec "+script))(k.t)
	defer helm.Stop(syscall.SIGKILL)
	var job workload
	testkit.Check(k.t, helm.Await(func() error {
		// The Job of an earlier command has a start time.
		if job = get[workload](k.namespace, jobName); job.Metadata.UID == "" || job.Status.StartTime != "" {
			return fmt.Errorf("helm has not created %s", jobName)
		}
		return nil
	}))
	testkit.Check(k.t, k.admit(k.podOf(jobName)))
	log, succeeded = k.runToEnd(job.Spec.Template.Spec)
	k.kubectl("patch", jobName, "--subresource=status", "--type=merge", "--patch", jobStatus(succeeded))
	succeeded = helm.Wait() == 0
	return log + helm.Output() + helm.Log(), succeeded
}

// runToEnd runs a pod's containers in order, until one fails.
func (k kubelet) runToEnd(pod podSpec) (log string, succeeded bool) {
	for _, spec := range slices.Concat(pod.InitContainers, pod.Containers) {
		c := k.start(pod, spec)
		status := c.Wait()
		log += fmt.Sprintf("%s%scontainer %s exited with %d\n", c.Output(), c.Log(), spec.Name, status)
		if status != 0 {
			return log, false
		}
	}
	return log, true
}

// jobStatus is the status that the Job controller gives a Job that has ended.
func jobStatus(succeeded bool) string {
	now := time.Now().UTC().Format(time.RFC3339)
	if succeeded {
		return fmt.Sprintf(`{"status": {"startTime": %[1]q, "completionTime": %[1]q, "succeeded": 1, "conditions": [
			{"type": "SuccessCriteriaMet", "status": "True"}, {"type": "Complete", "status": "True"}]}}`, now)
	}
	return fmt.Sprintf(`{"status": {"startTime": %q, "failed": 3, "conditions": [
		{"type": "FailureTarget", "status": "True", "reason": "BackoffLimitExceeded"},
		{"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded"}]}}`, now)
}
