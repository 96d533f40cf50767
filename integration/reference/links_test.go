package reference

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"
)

var (
	fenced      = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	codeSpan    = regexp.MustCompile("`[^`\n]*`")
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)|\b(?:src|href|srcset)="([^"]+)"`)
	heading     = regexp.MustCompile(`(?m)^#+ (.+)$`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
)

// anchors follows GitHub's rule.
func anchors(text string) (found []string) {
	seen := map[string]int{}
	for _, match := range heading.FindAllStringSubmatch(fenced.ReplaceAllString(text, ""), -1) {
		anchor := strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-")
		if seen[anchor]++; seen[anchor] > 1 {
			anchor += "-" + strconv.Itoa(seen[anchor]-1)
		}
		found = append(found, anchor)
	}
	return found
}

func brokenLinks(t *testing.T, tree fs.FS) (broken []string, checked int) {
	err := fs.WalkDir(tree, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".md" {
			return err
		}
		text, err := fs.ReadFile(tree, name)
		for _, match := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(fenced.ReplaceAllString(string(text), ""), ""), -1) {
			address := match[1] + match[2]
			if strings.Contains(address, ":") {
				continue
			}
			target, anchor, _ := strings.Cut(address, "#")
			if checked++; target == "" {
				target = path.Base(name)
			}
			target = path.Join(path.Dir(name), target)
			content, _ := fs.ReadFile(tree, target) // It may be a folder.
			if _, missing := fs.Stat(tree, target); missing != nil || anchor != "" && !slices.Contains(anchors(string(content)), anchor) {
				broken = append(broken, name+": "+address)
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return broken, checked
}

func TestLinksInTheDocsResolve(t *testing.T) {
	if broken, checked := brokenLinks(t, os.DirFS("../..")); len(broken) > 0 || checked == 0 {
		t.Errorf("of %d links, these lead nowhere:\n%s", checked, strings.Join(broken, "\n"))
	}
}

// Messages, comments, alert rules and example configs name pages by their path from the root.
func TestPagesThatTheCodeNamesExist(t *testing.T) {
	root := os.DirFS("../..")
	pagePath := regexp.MustCompile(`\b(docs/[\w/-]+\.md)(?:#([\w-]+))?`)
	checked := 0
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case slices.Contains([]string{".git", "bin", "integration/reference"}, name) && entry.IsDir():
			return fs.SkipDir
		case entry.IsDir():
			return nil
		}
		text, err := fs.ReadFile(root, name)
		for _, match := range pagePath.FindAllStringSubmatch(string(text), -1) {
			checked++
			page, missing := fs.ReadFile(root, match[1])
			if missing != nil || match[2] != "" && !slices.Contains(anchors(string(page)), match[2]) {
				t.Errorf("%s names %s, which does not exist", name, match[0])
			}
		}
		return err
	})
	if err != nil || checked == 0 {
		t.Errorf("%d paths were checked: %v", checked, err)
	}
}

func TestUsersPagesNameNoTest(t *testing.T) {
	testName := regexp.MustCompile("`Test[A-Z][a-z]*[A-Z/]\\w*")
	for _, page := range manual(t) {
		if found := testName.FindAllString(fenced.ReplaceAllString(page, ""), -1); found != nil {
			t.Errorf("the page %q names %q; move that to docs/internals", heading.FindString(page), found)
		}
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	broken, _ := brokenLinks(t, fstest.MapFS{
		"a.md":      {Data: []byte("# Top\n[x](#top) [x](docs) [x](docs/b.md#the-x_y-key-1) [x](docs/b.md#comment) [x](c.md) `[x](code)`")},
		"docs/b.md": {Data: []byte("# The `x_y` key\n## The `x_y` key\n```\n# comment\n```\n[x](../a.md#top) <img src=\"d.png\">")},
	})
	if want := []string{"a.md: docs/b.md#comment", "a.md: c.md", "docs/b.md: d.png"}; !slices.Equal(broken, want) {
		t.Errorf("got %q", broken)
	}
}
