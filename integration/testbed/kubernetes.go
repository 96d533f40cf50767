package testbed

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/internal/testkit"
)

// Kubernetes is a throwaway API server with its etcd. It has no controller, scheduler or kubelet, so it runs no pod.
type Kubernetes struct {
	bin, dir  string
	port      int
	processes []*Process
}

var sharedKubernetes = share(startKubernetes)

// SharedKubernetes is for tests that each keep to a namespace of their own.
func SharedKubernetes(t testing.TB) *Kubernetes {
	t.Helper()
	return testkit.Must(sharedKubernetes())(t)
}

// kubernetesBin installs conda-forge's helm, kubectl, kube-apiserver and etcd.
func kubernetesBin() (string, error) {
	const kubernetes, helm, etcd = "1.34.3", "4.2.0", "3.4.16"
	if err := Require("micromamba"); err != nil {
		return "", err
	}
	dir, err := installed("kubernetes-"+kubernetes+"-helm-"+helm+"-etcd-"+etcd, func(dir string) error {
		return runToEnd(exec.Command("micromamba", "create", "-y", "-q", "-p", filepath.Join(dir, "root"), "--override-channels", "-c", "conda-forge",
			"kubernetes-server="+kubernetes, "kubernetes-client="+kubernetes, "kubernetes-helm="+helm, "etcd="+etcd))
	})
	return filepath.Join(dir, "root", "bin"), err
}

func startKubernetes() (*Kubernetes, error) {
	bin, err := kubernetesBin()
	if err != nil {
		return nil, err
	}
	k := &Kubernetes{bin: bin, port: FreePort()}
	if k.dir, err = os.MkdirTemp("", "relay-kubernetes-"); err != nil {
		return nil, err
	}
	etcdPort := FreePort()
	if err = k.startEtcd(etcdPort); err == nil {
		err = k.startAPIServer(etcdPort)
	}
	if err != nil {
		k.Close()
		return nil, err
	}
	return k, nil
}

func (k *Kubernetes) startEtcd(port int) error {
	clients, peers := "http://"+Loopback(port), "http://"+Loopback(FreePort())
	return k.serve(func() error { return dialable(Loopback(port)) }, "etcd", "--data-dir=etcd", "--unsafe-no-fsync",
		"--listen-client-urls="+clients, "--advertise-client-urls="+clients,
		"--listen-peer-urls="+peers, "--initial-advertise-peer-urls="+peers, "--initial-cluster=default="+peers)
}

const kubernetesToken = "testbed-token"

func (k *Kubernetes) startAPIServer(etcdPort int) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	encoded, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return err
	}
	err = errors.Join(
		os.WriteFile(filepath.Join(k.dir, "accounts.key"), pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: encoded}), 0o600),
		os.WriteFile(filepath.Join(k.dir, "tokens.csv"), []byte(kubernetesToken+",admin,admin,system:masters\n"), 0o600))
	if err != nil {
		return err
	}
	client, err := k.Client(k.dir, "default")
	if err != nil {
		return err
	}
	ready := func() error {
		if err := dialable(Loopback(k.port)); err != nil {
			return err
		}
		_, err := client.Run("kubectl", "get", "--raw=/readyz")
		return err
	}
	return k.serve(ready, "kube-apiserver", "--etcd-servers=http://"+Loopback(etcdPort),
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port="+strconv.Itoa(k.port), "--cert-dir=certificates",
		"--endpoint-reconciler-type=none", // The reconciler refuses a loopback address.
		"--service-cluster-ip-range=127.1.0.0/24", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC",
		"--service-account-issuer=https://"+Loopback(k.port), "--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key",
		"--allow-privileged") // Pod Security, and not validation, must be what refuses a privileged pod.
}

// serve starts a server with an empty environment, and returns once it is ready.
func (k *Kubernetes) serve(ready func() error, program string, arguments ...string) error {
	command := exec.Command(filepath.Join(k.bin, program), arguments...)
	command.Dir, command.Env = k.dir, []string{}
	process, err := start(command, k.dir)
	if err != nil {
		return err
	}
	k.processes = append(k.processes, process)
	return process.Await(ready)
}

// Close ends the servers and removes their files.
func (k *Kubernetes) Close() {
	for _, process := range k.processes {
		process.Stop(syscall.SIGKILL)
	}
	_ = os.RemoveAll(k.dir)
}

// KubernetesClient runs helm and kubectl as the server's administrator. They get none of the developer's settings.
type KubernetesClient struct {
	bin, dir string
}

const kubeconfig = `apiVersion: v1
kind: Config
current-context: testbed
clusters: [{name: testbed, cluster: {server: "https://%s", certificate-authority: %q}}]
users: [{name: admin, user: {token: %s}}]
contexts: [{name: testbed, context: {cluster: testbed, user: admin, namespace: %q}}]
`

// Client works in dir, and keeps its settings and caches there. It does not create the namespace.
func (k *Kubernetes) Client(dir, namespace string) (KubernetesClient, error) {
	settings := fmt.Sprintf(kubeconfig, Loopback(k.port), filepath.Join(k.dir, "certificates", "apiserver.crt"), kubernetesToken, namespace)
	return KubernetesClient{k.bin, dir}, os.WriteFile(filepath.Join(dir, "kubeconfig"), []byte(settings), 0o600)
}

// Start runs helm, kubectl, or a program such as a shell that calls them.
func (c KubernetesClient) Start(program string, arguments ...string) (*Command, error) {
	return StartCommand(c.dir, "env", append([]string{
		"-i", "PATH=" + c.bin + ":" + os.Getenv("PATH"), "HOME=" + c.dir, "KUBECONFIG=" + filepath.Join(c.dir, "kubeconfig"),
		"HELM_CACHE_HOME=" + filepath.Join(c.dir, "helm-cache"), "HELM_CONFIG_HOME=" + filepath.Join(c.dir, "helm-config"),
		"HELM_DATA_HOME=" + filepath.Join(c.dir, "helm-data"), program,
	}, arguments...)...)
}

// Run is Start that waits, and returns the standard output. The error has the program's log.
func (c KubernetesClient) Run(program string, arguments ...string) (string, error) {
	command, err := c.Start(program, arguments...)
	if err != nil {
		return "", err
	}
	if status := command.Wait(); status != 0 {
		return command.Output(), fmt.Errorf("%s %s: exit status %d\n%s", program, strings.Join(arguments, " "), status, command.Log())
	}
	return command.Output(), nil
}
