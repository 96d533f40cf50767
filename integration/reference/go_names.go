package reference

import (
	"fmt"
	"go/types"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/packages"
)

// goNames lists the declarations of the public packages that the manual's pages show. A page shows a package-level name
// if its code has "package.Name". It shows a field or a method if it shows the type, and its code has that word too.
func goNames(manual []string) (names []string, _ error) {
	public, err := loadPublic()
	if err != nil {
		return nil, err
	}
	for _, page := range manual {
		words := codeWords(page)
		for _, each := range public {
			for _, name := range each.Scope().Names() {
				if !words[each.Name()+"."+name] {
					continue
				}
				for _, declaration := range declarations(each.Scope().Lookup(name), words) {
					names = append(names, "go "+shortPath(each)+": "+declaration)
				}
			}
		}
	}
	return names, nil
}

func loadPublic() (public []*types.Package, _ error) {
	listed, err := packages.Load(&packages.Config{Mode: packages.NeedName}, module+"/...")
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, each := range listed {
		folders := strings.Split(each.PkgPath, "/")
		private := slices.ContainsFunc(folders, func(folder string) bool {
			return folder == "internal" || folder == "integration" || folder == "examples"
		})
		if each.Name != "main" && !private {
			paths = append(paths, each.PkgPath)
		}
	}
	loaded, err := packages.Load(&packages.Config{Mode: packages.NeedName | packages.NeedTypes}, paths...)
	for _, each := range loaded {
		if len(each.Errors) > 0 {
			return nil, each.Errors[0]
		}
		public = append(public, each.Types)
	}
	return public, err
}

var (
	markdownCode = regexp.MustCompile("(?ms)^ *```.*?^ *```|`[^`\n]*`")
	dottedWords  = regexp.MustCompile(`\w+(\.\w+)*`)
)

// codeWords returns the words in a page's code blocks and code spans, and each pair of words that a dot joins.
func codeWords(page string) map[string]bool {
	words := map[string]bool{}
	code := strings.Join(markdownCode.FindAllString(page, -1), " ")
	for _, dotted := range dottedWords.FindAllString(code, -1) {
		parts := strings.Split(dotted, ".")
		for i, part := range parts {
			words[part] = true
			if i > 0 {
				words[parts[i-1]+"."+part] = true
			}
		}
	}
	return words
}

func shortPath(of *types.Package) string {
	return strings.TrimPrefix(of.Path(), strings.TrimSuffix(module, "relay"))
}

// declarations gives a struct a line for each shown field, so that it may grow. An interface may not grow, and has one line.
func declarations(object types.Object, shown map[string]bool) (lines []string) {
	if !object.Exported() || !shown[object.Name()] {
		return nil
	}
	qualify := func(other *types.Package) string {
		if other == object.Pkg() {
			return ""
		}
		return shortPath(other)
	}
	switch object := object.(type) {
	case *types.Const:
		return []string{fmt.Sprintf("%s = %s", types.ObjectString(object, qualify), object.Val().ExactString())}
	case *types.TypeName:
		for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
			lines = append(lines, declarations(method.Obj(), shown)...)
		}
		if fields, isStruct := object.Type().Underlying().(*types.Struct); isStruct {
			for field := range fields.Fields() {
				if field.Exported() && shown[field.Name()] {
					lines = append(lines, fmt.Sprintf("field %s.%s %s", object.Name(), field.Name(), types.TypeString(field.Type(), qualify)))
				}
			}
			return append(lines, "type "+object.Name()+" struct")
		}
	}
	return append(lines, types.ObjectString(object, qualify))
}
