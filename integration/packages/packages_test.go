//go:build packages

// Package packages tests what a user installs. `make test-packages` builds it first.
package packages

import (
	"debug/elf"
	"encoding/json"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

const (
	owner  = "github.com/relay"
	module = owner + "/relay"

	repositoryRoot = "../.."

	insertEvent = `INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
		VALUES ('flight', 'RL101', 'FlightBooked', '{}') RETURNING id::text`
)

func TestMain(m *testing.M) { testbed.Main(m) }

// Only committed work is installed.
func TestGoInstallFromAGitURL(t *testing.T) {
	revision, dir := run(t, ".", "git", "rev-parse", "HEAD"), t.TempDir()
	repository := url.URL{Scheme: "file", Path: run(t, ".", "git", "rev-parse", "--path-format=absolute", "--git-common-dir")}
	for name, value := range map[string]string{
		"GOBIN": dir, "GOPRIVATE": owner, "GIT_ALLOW_PROTOCOL": "file",
		"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "url." + repository.String() + ".insteadOf", "GIT_CONFIG_VALUE_0": "https://" + module,
	} {
		t.Setenv(name, value)
	}
	run(t, dir, "go", "install", module+"/cmd/relay@"+revision)

	binary := filepath.Join(dir, "relay")
	expectVersionOfHead(t, binary, false)
	expectToRelay(t, binary, "../../configs/relay.yaml")
}

func TestArchive(t *testing.T) {
	dir := t.TempDir()
	run(t, dir, "tar", "-xf", artifact(t, "*.tar.gz"))
	expectRelease(t, filepath.Join(dir, "relay"), filepath.Join(dir, "configs/relay.yaml"))
	expectLicenses(t, filepath.Join(dir, "relay"), filepath.Join(dir, "LICENSE"), filepath.Join(dir, "licenses"))
}

func TestDeb(t *testing.T) {
	dir, deb := t.TempDir(), artifact(t, "*.deb")
	run(t, dir, "dpkg-deb", "--raw-extract", deb, ".")
	testkit.Must(os.Stat(filepath.Join(dir, "usr/lib/systemd/system/relay.service")))(t)
	if secrets := testkit.Must(os.Stat(filepath.Join(dir, "etc/relay/relay.env")))(t); secrets.Mode().Perm() != 0o600 {
		t.Errorf("relay.env has the mode %s", secrets.Mode())
	}
	if kept := run(t, dir, "sort", "DEBIAN/conffiles"); kept != "/etc/relay/relay.env\n/etc/relay/relay.yaml" {
		t.Errorf("an upgrade keeps only %q", kept)
	}
	expectRelease(t, filepath.Join(dir, "usr/bin/relay"), filepath.Join(dir, "etc/relay/relay.yaml"))
	expectInstalledLicenses(t, dir)
}

func artifact(t *testing.T, pattern string) string {
	found := testkit.Must(filepath.Glob("../../bin/dist/" + pattern))(t)
	if len(found) != 1 {
		t.Fatalf("bin/dist/%s matches %q; run `make test-packages`", pattern, found)
	}
	return testkit.Must(filepath.Abs(found[0]))(t)
}

func expectRelease(t *testing.T, binary, config string) {
	expectStaticBuildOfHead(t, binary)
	expectToRelay(t, binary, config)
}

func expectStaticBuildOfHead(t *testing.T, binary string) {
	file := testkit.Must(elf.Open(binary))(t)
	defer file.Close()
	if slices.ContainsFunc(file.Progs, func(part *elf.Prog) bool { return part.Type == elf.PT_INTERP || part.Type == elf.PT_DYNAMIC }) {
		t.Error("the binary is not static")
	}
	expectVersionOfHead(t, binary, run(t, ".", "git", "status", "--porcelain") != "")
}

func expectVersionOfHead(t *testing.T, binary string, dirty bool) {
	var report struct{ Version string }
	testkit.Check(t, json.Unmarshal([]byte(run(t, t.TempDir(), binary, "version", "--json")), &report))
	t.Log("version", report.Version)
	revision, tags := run(t, ".", "git", "rev-parse", "HEAD"), strings.Fields(run(t, ".", "git", "tag", "--points-at", "HEAD"))
	version, saysDirty := strings.CutSuffix(report.Version, "+dirty")
	if saysDirty != dirty || !strings.HasSuffix(version, "-"+revision[:12]) && !slices.Contains(tags, version) {
		t.Errorf("HEAD is %s, with the tags %q, and dirty is %t", revision, tags, dirty)
	}
}

// expectToRelay runs in an empty folder, with only the variables that the config needs.
func expectToRelay(t *testing.T, binary, config string) {
	database, broker, dir := testbed.NewDatabase(t, testbed.SharedPostgres(t)), testbed.Own(testbed.StartFakeKafka())(t), t.TempDir()
	testkit.Check(t, broker.CreateTopic("flight.events", 1))
	relay := []string{"-i", "DATABASE_URL=" + database.URL, "KAFKA_BROKERS=" + broker.Address, binary, "-c", testkit.Must(filepath.Abs(config))(t)}
	run(t, dir, "env", append(relay, "init")...)
	ids := testbed.Column[string](database, insertEvent)
	run(t, dir, "env", append(relay, "run", "--drain", "--listen=off")...)
	if messages := testkit.Must(broker.Read("flight.events"))(t); len(messages) != 1 || messages[0].Headers["id"] != ids[0] {
		t.Errorf("the topic has %v, want the event %s", messages, ids[0])
	}
}

func run(t *testing.T, dir, program string, arguments ...string) string {
	t.Helper()
	var log strings.Builder
	command := exec.Command(program, arguments...)
	command.Dir, command.Stderr = dir, &log
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, &log)
	}
	return strings.TrimSpace(string(output))
}
