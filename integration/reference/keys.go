package reference

import (
	"go/ast"
	"go/token"
	"go/types"
	"reflect"
	"regexp"
	"strconv"
	"strings"
)

// keyReader turns structs with yaml tags into rows.
type keyReader struct {
	fields       []*taggedField
	byPosition   map[token.Pos]*taggedField
	typeComments map[types.Type]string
	// overrides are the comments of embedded structs. Each replaces that of the field whose name it begins with.
	overrides map[token.Pos]string
	faults    []error
}

type taggedField struct {
	file
	name    *ast.Ident
	comment string
	listed  bool
}

func newKeyReader(daemon program) *keyReader {
	k := &keyReader{byPosition: map[token.Pos]*taggedField{}, typeComments: map[types.Type]string{}, overrides: map[token.Pos]string{}}
	for _, f := range daemon.files() {
		for node := range ast.Preorder(f.syntax) {
			switch node := node.(type) {
			case *ast.GenDecl:
				if node.Tok == token.TYPE && len(node.Specs) == 1 {
					k.typeComments[f.TypesInfo.TypeOf(node.Specs[0].(*ast.TypeSpec).Name)] = strings.Join(strings.Fields(node.Doc.Text()), " ")
				}
			case *ast.Field:
				if embedded, qualified := node.Type.(*ast.SelectorExpr); qualified && len(node.Names) == 0 {
					k.overrides[embedded.Sel.Pos()] = strings.Join(strings.Fields(node.Doc.Text()), " ")
				}
				if node.Tag == nil || len(node.Names) == 0 {
					continue
				}
				tag, _ := strconv.Unquote(node.Tag.Value) // It has compiled.
				if key := reflect.StructTag(tag).Get("yaml"); key != "" && key != "-" && key != inline {
					field := &taggedField{file: f, name: node.Names[0], comment: strings.Join(strings.Fields(node.Doc.Text()), " ")}
					k.fields, k.byPosition[field.name.Pos()] = append(k.fields, field), field
				}
			}
		}
	}
	return k
}

// finish also finds the keys that no section has led to.
func (k *keyReader) finish() []error {
	for _, field := range k.fields {
		if !field.listed {
			k.faults = append(k.faults, field.errorf(field.name.Pos(), "%s is a key of no section; add its struct to configPage", field.name))
		}
	}
	return k.faults
}

const inline, required = ",inline", "required"

// rows flattens nested keys. A key that only holds others needs no comment, and then has no row.
func (k *keyReader) rows(holder types.Type, prefix string) [][]string {
	return k.rowsWith(holder, prefix, "")
}

func (k *keyReader) rowsWith(holder types.Type, prefix, override string) (rows [][]string) {
	fields := nested(holder)
	keys := map[string]string{}
	for i := range fields.NumFields() {
		keys[fields.Field(i).Name()] = reflect.StructTag(fields.Tag(i)).Get("yaml")
	}
	for i := range fields.NumFields() {
		variable := fields.Field(i)
		key, field := keys[variable.Name()], k.byPosition[variable.Pos()]
		if key == inline {
			rows = append(rows, k.rowsWith(variable.Type(), prefix, k.overrides[variable.Pos()])...)
		}
		if field == nil {
			continue
		}
		kind := kindOf(variable.Type(), reflect.StructTag(fields.Tag(i)).Get("unit"))
		comment := field.comment
		if strings.HasPrefix(override, variable.Name()+" ") {
			comment = override
		}
		meaning, initial := explain(comment, variable.Name(), keys)
		if initial == "" && kind == "bool" {
			initial = code("false")
		}
		if meaning != "" {
			rows = append(rows, []string{code(prefix + key), kind, initial, meaning})
		} else if nested(variable.Type()) == nil && !field.listed {
			k.faults = append(k.faults, field.errorf(variable.Pos(), "key %s has no description; give %s a doc comment", prefix+key, variable.Name()))
		}
		if field.listed = true; nested(variable.Type()) != nil {
			rows = append(rows, k.rows(variable.Type(), prefix+key+".")...)
		}
	}
	return rows
}

// nested is the struct whose keys a value has, or nil.
func nested(value types.Type) *types.Struct {
	if pointer, points := value.(*types.Pointer); points {
		value = pointer.Elem()
	}
	if strings.HasSuffix(value.String(), "yaml/v3.Node") {
		return nil
	}
	fields, _ := value.Underlying().(*types.Struct)
	return fields
}

func kindOf(value types.Type, unit string) string {
	switch basis := strings.TrimPrefix(value.Underlying().String(), "*"); {
	case value.String() == "time.Duration":
		return "duration"
	case unit == "bytes":
		return "size"
	case basis == "string":
		return "text"
	case basis == "bool":
		return "bool"
	case basis == "int", basis == "float64":
		return "number"
	case strings.HasPrefix(basis, "[]"):
		return "list"
	}
	return "map"
}

var (
	goName = regexp.MustCompile(`\b[A-Z]\w*[a-z][A-Z]\w*\b`)
	// The ways for a comment to say what holds without the key.
	lastDefault   = regexp.MustCompile(`\s*(?:The default is(?: to)?|Default:|By default) (.+)\.$`)
	markedDefault = regexp.MustCompile(`("[^"]+") \(the default\)`)
	lastRequired  = regexp.MustCompile(`\s*Required( .+)?\.$`)
	firstRequired = regexp.MustCompile(`^is required(?:[.:]|, and) `)
	nothing       = regexp.MustCompile(`^(?:there is )?none(?: is)?$`)
	literal       = regexp.MustCompile(`^(?:true|false|\d\S*)$`)
)

// explain reads a comment like `Table is the outbox. The default is "outbox".`
func explain(comment, name string, keys map[string]string) (meaning, initial string) {
	if rest, named := strings.CutPrefix(comment, name); named && strings.IndexAny(rest, " ,") == 0 {
		comment = strings.TrimLeft(rest, " ,")
	}
	comment = goName.ReplaceAllStringFunc(comment, func(word string) string {
		if keys[word] != "" {
			return code(keys[word])
		}
		return word
	})
	if match := lastDefault.FindStringSubmatch(comment); match != nil {
		comment, initial = strings.TrimSuffix(comment, match[0]), nothing.ReplaceAllString(literal.ReplaceAllString(match[1], "`$0`"), "none")
	} else if match := markedDefault.FindStringSubmatch(comment); match != nil {
		comment, initial = strings.Replace(comment, match[0], match[1], 1), match[1]
	} else if match := lastRequired.FindStringSubmatch(comment); match != nil {
		comment, initial = strings.TrimSuffix(comment, match[0]), required+match[1]
	} else if match := firstRequired.FindString(comment); match != "" {
		comment, initial = strings.TrimPrefix(comment, match), required
	}
	return prose(sentence(strings.TrimPrefix(strings.TrimPrefix(comment, "is "), "are "))), prose(initial)
}
