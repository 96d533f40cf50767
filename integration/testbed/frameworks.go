package testbed

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Python is a cached virtual environment, and the wheels from which it was installed.
type Python struct{ Bin, Wheels string }

// InstallPython takes requirements like "django==5.2.20".
func InstallPython(requirements ...string) (Python, error) {
	if err := Require("python3"); err != nil {
		return Python{}, err
	}
	dir, err := installed(cacheName("python", strings.Join(requirements, " ")), func(dir string) error {
		pip, wheels := filepath.Join(dir, "venv", "bin", "pip"), filepath.Join(dir, "wheels")
		if err := runToEnd(exec.Command("python3", "-m", "venv", filepath.Join(dir, "venv"))); err != nil {
			return err
		}
		if err := runToEnd(exec.Command(pip, append([]string{"download", "--dest", wheels}, requirements...)...)); err != nil {
			return err
		}
		return runToEnd(exec.Command(pip, append([]string{"install", "--no-index", "--find-links", wheels}, requirements...)...))
	})
	return Python{Bin: filepath.Join(dir, "venv", "bin"), Wheels: filepath.Join(dir, "wheels")}, err
}

// MavenRepository returns a cached local repository with which `mvn --offline package` can build a project that has this pom.xml.
func MavenRepository(pom string) (string, error) {
	if err := Require("java", "javac", "mvn"); err != nil {
		return "", err
	}
	dir, err := installed(cacheName("maven", pom), func(dir string) error {
		// Maven fetches some of a plugin's dependencies only when the plugin runs, so this builds a real program.
		sources := filepath.Join(dir, "src", "main", "java")
		if err := os.MkdirAll(sources, 0o755); err != nil {
			return err
		}
		const program = "public class Main { public static void main(String[] arguments) {} }"
		if err := os.WriteFile(filepath.Join(sources, "Main.java"), []byte(program), 0o644); err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, "pom.xml"), []byte(pom), 0o644); err != nil {
			return err
		}
		if err := runToEnd(exec.Command("mvn", "-q", "-B", "-f", dir, "-Dmaven.repo.local="+filepath.Join(dir, "repository"), "package")); err != nil {
			return err
		}
		return os.RemoveAll(filepath.Join(dir, "target"))
	})
	return filepath.Join(dir, "repository"), err
}

// cacheName changes with the list of dependencies, so that a new version is installed afresh.
func cacheName(kind, dependencies string) string {
	sum := sha256.Sum256([]byte(dependencies))
	return fmt.Sprintf("%s-%x", kind, sum[:6])
}
