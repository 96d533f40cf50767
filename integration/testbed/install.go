package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/relay/relay/internal/testkit"
)

// installed returns a cached folder, which fill makes the first time. Test
// packages run in parallel, so the work is done under a file lock.
func installed(name string, fill func(dir string) error) (string, error) {
	cache, err := os.UserCacheDir()
	// Postgres runs as another user then, who cannot enter root's home.
	if os.Geteuid() == 0 {
		cache, err = "/var/cache", nil
	}
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "relay-testbed", name)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	lock, err := os.Create(dir + ".lock")
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return "", err
	}
	complete := dir + ".complete"
	if _, err := os.Stat(complete); err == nil {
		return dir, nil
	}
	fmt.Fprintf(os.Stderr, "testbed: installing %s into %s\n", name, dir)
	if err := os.RemoveAll(dir); err != nil {
		return "", err
	}
	if err := os.Mkdir(dir, 0o755); err != nil {
		return "", err
	}
	if err := fill(dir); err != nil {
		return "", fmt.Errorf("%s is %w, because installing it failed: %w", name, testkit.ErrUnavailable, err)
	}
	return dir, os.WriteFile(complete, nil, 0o644)
}

// sandbox is a scratch folder, and the user who runs programs in it.
// Postgres and PgBouncer refuse to run as root.
type sandbox struct {
	dir  string
	user *syscall.Credential
}

func newSandbox(name string) (sandbox, error) {
	if os.Geteuid() != 0 {
		dir, err := os.MkdirTemp("", "relay-"+name+"-")
		return sandbox{dir: dir}, err
	}
	const conventionalNobody = 65534
	uid, gid := conventionalNobody, conventionalNobody
	if nobody, err := user.Lookup("nobody"); err == nil {
		uid, _ = strconv.Atoi(nobody.Uid)
		gid, _ = strconv.Atoi(nobody.Gid)
	}
	// Root's own TMPDIR may be closed to that user.
	dir, err := os.MkdirTemp("/tmp", "relay-"+name+"-")
	if err == nil {
		err = os.Chown(dir, uid, gid)
	}
	return sandbox{dir, &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}, err
}

func (s sandbox) command(program string, arguments ...string) *exec.Cmd {
	command := exec.Command(program, arguments...)
	command.Dir, command.Env = s.dir, []string{"LC_ALL=C", "PATH=" + os.Getenv("PATH")}
	command.SysProcAttr = &syscall.SysProcAttr{Credential: s.user}
	return command
}

// installedFromNPM returns a folder from which node can load the package.
func installedFromNPM(name, version string) (string, error) {
	if err := Require("node", "npm"); err != nil {
		return "", err
	}
	return installed(name+"-"+version, func(dir string) error {
		return runToEnd(exec.Command("npm", "install", "--prefix", dir, "--no-audit", "--no-fund", "--ignore-scripts", name+"@"+version))
	})
}
