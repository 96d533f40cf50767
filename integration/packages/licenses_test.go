//go:build packages

package packages

import (
	"bytes"
	"debug/buildinfo"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/internal/testkit"
)

var (
	licenseName = regexp.MustCompile(`(?i)^(licen[cs]e|copying)([-.].*)?$`)
	noticeName  = regexp.MustCompile(`(?i)^(notice|patents)(\.txt|\.md)?$`)
)

// expectInstalledLicenses checks the layout that the deb and the image share.
func expectInstalledLicenses(t *testing.T, root string) {
	doc := filepath.Join(root, "usr/share/doc/relay")
	expectLicenses(t, filepath.Join(root, "usr/bin/relay"), filepath.Join(doc, "copyright"), filepath.Join(doc, "licenses"))
}

// expectLicenses compares the shipped files with the originals of relay, of Go, and of every module that is linked.
func expectLicenses(t *testing.T, binary, ownLicense, licenses string) {
	expectCopy(t, "../../LICENSE", ownLicense)
	expectLicensesOf(t, run(t, ".", "go", "env", "GOROOT"), filepath.Join(licenses, "go"))

	var modules []string
	for _, dependency := range testkit.Must(buildinfo.ReadFile(binary))(t).Deps {
		modules = append(modules, dependency.Path)
	}
	if len(modules) == 0 {
		t.Fatal("the binary's build info lists no module")
	}
	linked := len(modules)
	modules = slices.Compact(slices.Sorted(slices.Values(append(modules, modulesOfReleasedPlatforms(t)...))))
	t.Logf("the binary links %d modules, and all released platforms together link %d", linked, len(modules))

	folders := run(t, repositoryRoot, "env", append([]string{"GOWORK=off", "go", "list", "-m", "-f", "{{.Path}} {{.Dir}}"}, modules...)...)
	for line := range strings.SplitSeq(folders, "\n") {
		path, source, _ := strings.Cut(line, " ")
		expectLicensesOf(t, source, filepath.Join(licenses, path))
	}
}

// modulesOfReleasedPlatforms covers the binaries that only a tagged release builds.
func modulesOfReleasedPlatforms(t *testing.T) (modules []string) {
	var release struct{ Builds []struct{ Targets []string } }
	testkit.Check(t, yaml.Unmarshal(testkit.Must(os.ReadFile("../../.goreleaser.yaml"))(t), &release))
	for _, build := range release.Builds {
		for _, target := range build.Targets {
			system, processor, _ := strings.Cut(target, "_")
			modules = append(modules, strings.Fields(run(t, repositoryRoot, "env", "GOOS="+system, "GOARCH="+processor, "CGO_ENABLED=0", "GOWORK=off",
				"go", "list", "-deps", "-f", "{{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}", "./cmd/relay"))...)
		}
	}
	return modules
}

func expectLicensesOf(t *testing.T, source, shipped string) {
	licensed := false
	for _, file := range testkit.Must(os.ReadDir(source))(t) {
		name := file.Name()
		if file.IsDir() || filepath.Ext(name) == ".go" {
			continue
		}
		if licenseName.MatchString(name) || noticeName.MatchString(name) {
			expectCopy(t, filepath.Join(source, name), filepath.Join(shipped, name))
		}
		licensed = licensed || licenseName.MatchString(name)
	}
	if !licensed {
		t.Errorf("%s has no licence file", source)
	}
}

func expectCopy(t *testing.T, original, shipped string) {
	text, err := os.ReadFile(shipped)
	if err != nil {
		t.Errorf("%s is not shipped: %v", original, err)
	} else if !bytes.Equal(text, testkit.Must(os.ReadFile(original))(t)) {
		t.Errorf("%s differs from %s", shipped, original)
	}
}
