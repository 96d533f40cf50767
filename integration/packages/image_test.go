//go:build packages

package packages

import (
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

const (
	imageName = "localhost/relay"
	// storageVariable names the folder in which buildah keeps the image.
	storageVariable = "RELAY_TEST_IMAGE_STORAGE"
)

// TestImage builds the image, and then runs itself again in a new network namespace. The image's default command
// listens on port 9642 of every interface, and in that namespace there is only loopback.
func TestImage(t *testing.T) {
	if storage := os.Getenv(storageVariable); storage != "" {
		run(t, ".", "ip", "link", "set", "lo", "up")
		c := newContainer(t, storage)
		t.Run("files", c.expectFiles)
		t.Run("relays", c.expectToRelay)
		return
	}
	if _, err := exec.LookPath("buildah"); err != nil || os.Geteuid() != 0 {
		testkit.Check(t, fmt.Errorf("buildah, run as root, is %w", testkit.ErrUnavailable))
	}
	storage := t.TempDir()
	// A strict umask must not make the files unreadable for the image's user.
	run(t, repositoryRoot, "sh", "-c", `umask 077 && exec "$@"`, "sh",
		"make", "image", "IMAGE="+imageName, "BUILDER=buildah "+strings.Join(storageFlags(storage), " "), "BUILDAH_ISOLATION=chroot")

	inner := exec.Command("unshare", "--net", testkit.Must(os.Executable())(t), "-test.v", "-test.run=^TestImage$")
	inner.Env = append(os.Environ(), storageVariable+"="+storage, "RELAY_TEST_NO_SKIPS=1")
	output, err := inner.CombinedOutput()
	t.Logf("in the network namespace:\n%s", output)
	testkit.Check(t, err)
}

func TestImageRefusesABundleWithoutCertificates(t *testing.T) {
	output, err := exec.Command("make", "-C", repositoryRoot, "image-files", "CA_BUNDLE=LICENSE").CombinedOutput()
	if err == nil || !strings.Contains(string(output), "Found no CA certificates in LICENSE") {
		t.Errorf("%v\n%s", err, output)
	}
}

// storageFlags select the vfs driver, which works on any file system.
func storageFlags(storage string) []string {
	return []string{"--root", filepath.Join(storage, "root"), "--runroot", filepath.Join(storage, "run"), "--storage-driver", "vfs"}
}

type container struct {
	storage, name string
	// root is the container's file system, as the host sees it.
	root   string
	config struct{ Entrypoint, Cmd []string }
}

func newContainer(t *testing.T, storage string) container {
	buildah := func(arguments ...string) string {
		return run(t, ".", "buildah", append(storageFlags(storage), arguments...)...)
	}
	c := container{storage: storage, name: buildah("from", "--pull-never", imageName)}
	t.Cleanup(func() { buildah("rm", c.name) })
	c.root = buildah("mount", c.name)
	config := buildah("inspect", "--type", "image", imageName)
	var image struct {
		OCIv1 struct{ Config json.RawMessage }
	}
	testkit.Check(t, json.Unmarshal([]byte(config), &image))
	testkit.Check(t, json.Unmarshal(image.OCIv1.Config, &c.config))
	return c
}

func (c container) expectFiles(t *testing.T) {
	const binary, certificates = "usr/bin/relay", "etc/ssl/certs/ca-certificates.crt"
	expectStaticBuildOfHead(t, filepath.Join(c.root, binary))
	expectInstalledLicenses(t, c.root)
	if !x509.NewCertPool().AppendCertsFromPEM(testkit.Must(os.ReadFile(filepath.Join(c.root, certificates)))(t)) {
		t.Errorf("%s has no certificate", certificates)
	}
	testkit.Must(os.Stat(filepath.Join(c.root, "tmp")))(t)

	// No other file may be there, which rules out a shell.
	testkit.Check(t, fs.WalkDir(os.DirFS(c.root), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == "." {
			return err
		}
		var want fs.FileMode
		switch {
		case path == "tmp":
			want = fs.ModeDir | fs.ModeSticky | 0o777
		case entry.IsDir():
			want = fs.ModeDir | 0o755
		case path == binary:
			want = 0o755
		case path == certificates || strings.HasPrefix(path, "usr/share/doc/relay/"):
			want = 0o644
		default:
			t.Errorf("the image has the unexpected file %s", path)
			return nil
		}
		info := testkit.Must(entry.Info())(t)
		if uid := info.Sys().(*syscall.Stat_t).Uid; info.Mode() != want || uid != 0 {
			t.Errorf("%s has the mode %s and the owner %d, want %s and root", path, info.Mode(), uid, want)
		}
		return nil
	}))
}

func (c container) expectToRelay(t *testing.T) {
	database, broker := testbed.NewDatabase(t, testbed.SharedPostgres(t)), testbed.Own(testbed.StartFakeKafka())(t)
	testkit.Check(t, broker.CreateTopic("flight.events", 1))
	config := filepath.Join(t.TempDir(), "relay.yaml")
	run(t, repositoryRoot, "install", "-m", "644", "deploy/relay.yaml", config)
	// `buildah run` applies the image's user, variables and working directory, but not its entrypoint or command.
	entrypoint := slices.Concat(storageFlags(c.storage), []string{
		"run", "--isolation", "chroot", "--volume", config + ":/etc/relay/relay.yaml:ro",
		"--env", "DATABASE_URL=" + database.URL, "--env", "KAFKA_BROKERS=" + broker.Address, c.name, "--",
	}, c.config.Entrypoint)

	run(t, ".", "buildah", slices.Concat(entrypoint, []string{"init"})...)
	ids := testbed.Column[string](database, insertEvent)
	buildah := testkit.Must(testbed.StartCommand(t.TempDir(), "buildah", slices.Concat(entrypoint, c.config.Cmd)...))(t)
	t.Cleanup(func() { buildah.Stop(syscall.SIGTERM) })
	testkit.Check(t, buildah.Await(func() error {
		if status, _, err := testbed.Get(9642, "/readyz"); status != http.StatusOK {
			return fmt.Errorf("/readyz answers %d: %w", status, err)
		}
		if messages, err := broker.Read("flight.events"); len(messages) != 1 || messages[0].Headers["id"] != ids[0] {
			return fmt.Errorf("the topic has %v, want the event %s: %w", messages, ids[0], err)
		}
		return nil
	}))

	pid := c.relayPID(t)
	status := string(testkit.Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))(t))
	for _, line := range []string{"Uid:\t65532\t65532\t65532\t65532\n", "Gid:\t65532\t65532\t65532\t65532\n"} {
		if !strings.Contains(status, line) {
			t.Errorf("the process's status lacks %q:\n%s", line, status)
		}
	}
	if _, err := os.Stat(fmt.Sprintf("/proc/%d/root/bin/sh", pid)); !os.IsNotExist(err) {
		t.Errorf("the process can see /bin/sh (%v)", err)
	}
	testkit.Check(t, syscall.Kill(pid, syscall.SIGTERM))
	if exit := buildah.Wait(); exit != 0 {
		t.Errorf("relay exited with %d after SIGTERM:\n%s", exit, buildah.Log())
	}
}

// relayPID finds the process that runs this container's own copy of the binary.
func (c container) relayPID(t *testing.T) int {
	binary := testkit.Must(os.Stat(filepath.Join(c.root, "usr/bin/relay")))(t)
	for _, link := range testkit.Must(filepath.Glob("/proc/[0-9]*/exe"))(t) {
		if program, err := os.Stat(link); err == nil && os.SameFile(program, binary) {
			return testkit.Must(strconv.Atoi(filepath.Base(filepath.Dir(link))))(t)
		}
	}
	t.Fatal("no process runs the image's binary")
	return 0
}
