package reference

import (
	"cmp"
	"fmt"
	"go/ast"
	"go/types"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// Names lists, sorted, the names that users may rely on: the daemon's, and the Go names that a page
// of the manual shows. A change that would break a user's program takes a line away.
func Names(root *cobra.Command, manual []string) ([]string, error) {
	daemon, err := load(daemonPath)
	if err != nil {
		return nil, err
	}
	exported, err := goNames(manual)
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(
		exported, commandNames(root), keyNames(daemon), metricNames(daemon), routeNames(daemon), outputNames(daemon))))), err
}

func commandNames(root *cobra.Command) (names []string) {
	for _, command := range append(leaves(root), root) {
		names = append(names, "command "+command.CommandPath())
		command.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			names = append(names, fmt.Sprintf("command %s --%s %s", command.CommandPath(), flag.Name, flag.Value.Type()))
			if flag.Shorthand != "" {
				names = append(names, fmt.Sprintf("command %s -%s is --%s", command.CommandPath(), flag.Shorthand, flag.Name))
			}
		})
	}
	return names
}

// keyHolders lists every struct that has keys of the config.
func keyHolders(daemon program) []adapter {
	holders := slices.Concat(registered(daemon, "Source"), registered(daemon, "Sink"))
	for _, shared := range []string{"file", "pipeline", "source", "target", "sink"} {
		holders = append(holders, adapter{shared, daemon[configPath].Types.Scope().Lookup(shared + "Keys").Type()})
	}
	return holders
}

func keyNames(daemon program) (names []string) {
	k := newKeyReader(daemon)
	for _, holder := range keyHolders(daemon) {
		for _, row := range k.rows(holder.keys, "") {
			names = append(names, fmt.Sprintf("config %s: %s %s", holder.name, strings.Trim(row[0], "`"), row[1]))
		}
	}
	return names
}

func metricNames(daemon program) (names []string) {
	for _, f := range daemon.files() {
		for _, each := range new(page).definitions(f) {
			names = append(names, fmt.Sprintf("metric %s{%s} %s", each.name, strings.ReplaceAll(strings.Join(each.labels, ","), "`", ""), each.kind))
		}
	}
	return names
}

func routeNames(daemon program) (names []string) {
	for _, f := range daemon.files() {
		for node := range ast.Preorder(f.syntax) {
			if call, isCall := node.(*ast.CallExpr); isCall && len(call.Args) > 0 && strings.HasPrefix(f.text(call.Args[0]), "GET /") {
				names = append(names, "http "+f.text(call.Args[0]))
			}
		}
	}
	return names
}

// outputNames lists the fields of /api/status, and of whatever a command hands to report, under its file's name.
func outputNames(daemon program) []string {
	names := jsonFields("json /api/status: ", daemon[module+"/internal/statuspage"].Types.Scope().Lookup("report").Type())
	commands := daemon[module+"/cli"]
	for name, instance := range commands.TypesInfo.Instances {
		if _, forwarded := instance.TypeArgs.At(0).(*types.TypeParam); name.Name == "report" && !forwarded {
			command := strings.TrimSuffix(filepath.Base(commands.Fset.Position(name.Pos()).Filename), ".go")
			names = append(names, jsonFields("json "+command+": ", instance.TypeArgs.At(0))...)
		}
	}
	return names
}

func jsonFields(path string, value types.Type) (names []string) {
	if value.String() == "time.Time" {
		return []string{path + " time"}
	}
	switch shape := value.Underlying().(type) {
	case *types.Pointer:
		return jsonFields(path, shape.Elem())
	case *types.Map:
		return jsonFields(path+".*", shape.Elem())
	case *types.Slice:
		if shape.Elem().String() == "byte" {
			return []string{path + " " + value.String()}
		}
		return jsonFields(path+"[]", shape.Elem())
	case *types.Struct:
		for i := range shape.NumFields() {
			field := shape.Field(i)
			switch key, _, _ := strings.Cut(reflect.StructTag(shape.Tag(i)).Get("json"), ","); {
			case key == "" && field.Embedded():
				names = append(names, jsonFields(path, field.Type())...)
			case key != "-" && field.Exported():
				names = append(names, jsonFields(path+"."+cmp.Or(key, field.Name()), field.Type())...)
			}
		}
		return names
	case *types.Basic:
		if shape.Info()&types.IsNumeric != 0 {
			return []string{path + " number"}
		}
	}
	return []string{path + " " + value.Underlying().String()}
}
