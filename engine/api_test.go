package engine_test

import (
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/relay/relay/engine"
	"github.com/relay/relay/internal/testkit"
)

func TestNoClientLibraryIsLinked(t *testing.T) {
	const clients = `jackc/|franz-go|aws-sdk|smithy|nats-io|relay/sink/|relay/source/`
	for directory, unwanted := range map[string]string{".": clients + `|relay/internal/config|cobra`, "../cli": clients} {
		linked := testkit.Must(exec.CommandContext(t.Context(), "go", "list", "-deps", directory).Output())(t)
		if found := regexp.MustCompile(`.*(`+unwanted+`).*`).FindAll(linked, -1); found != nil {
			t.Errorf("%s links %s", directory, found)
		}
	}
}

func TestTheAPIHasNoInternalType(t *testing.T) {
	seen := map[reflect.Type]bool{}
	var visit func(reflect.Type)
	visit = func(typ reflect.Type) {
		if seen[typ] {
			return
		}
		seen[typ] = true
		if strings.Contains(typ.PkgPath(), "relay/internal/") {
			t.Errorf("the API has %s", typ)
		}
		for method := range typ.Methods() {
			visit(method.Type)
		}
		switch typ.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Map:
			visit(typ.Elem())
		case reflect.Func:
			for parameter := range typ.Ins() {
				visit(parameter)
			}
			for result := range typ.Outs() {
				visit(result)
			}
		case reflect.Struct:
			for field := range typ.Fields() {
				if field.IsExported() {
					visit(field.Type)
				}
			}
		default: // No other kind refers to a type.
		}
	}
	visit(reflect.TypeOf(engine.New))
}

func TestTheManualShowsOnlyCompiledCode(t *testing.T) {
	normalize := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	var compiled string
	for _, path := range []string{
		"example_test.go", "../examples/embedded/main.go", "../examples/custom-sink/main.go", "../examples/custom-sink/sink.go",
	} {
		compiled += normalize(string(testkit.Must(os.ReadFile(path))(t)))
	}
	manual := string(testkit.Must(os.ReadFile("../docs/guides/embedding.md"))(t))
	for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(manual, -1) {
		if !strings.Contains(compiled, normalize(block[1])) {
			t.Errorf("no example has this code:\n%s", block[1])
		}
	}
}
