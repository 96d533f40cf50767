package reference

import (
	"fmt"
	"go/ast"
	"go/types"
	"regexp"
	"slices"
	"strings"
)

const configPath = module + "/internal/config"

func configPage(daemon program) (string, error) {
	p := newPage("Config reference", "the doc comments of the config's structs")
	p.block("Every key of `relay.yaml`. [The config file](config-file.md) has the syntax.")
	k := newKeyReader(daemon)
	shared := func(title, name string) {
		p.block("%s", title)
		if declared := daemon[configPath].Types.Scope().Lookup(name); declared != nil {
			p.table(keyHeader, k.rows(declared.Type(), ""))
		}
	}
	shared("## Top level", "fileKeys")
	shared("## A pipeline", "pipelineKeys")
	shared("## Every source", "sourceKeys")
	p.adapters(k, registered(daemon, "Source"))
	shared("## Every sink and target", "targetKeys")
	shared("## Every sink, but no target", "sinkKeys")
	p.adapters(k, registered(daemon, "Sink"))
	// Only a source outside this module has these keys.
	k.rows(daemon[module+"/source/postgres"].Types.Scope().Lookup("StoresConfig").Type(), "")
	p.faults = k.finish()
	return p.result()
}

var keyHeader = []string{"Key", "Type", "Default", "Meaning"}

// adapter is a type of source or sink that the daemon registers.
type adapter struct {
	name string
	keys types.Type
}

// registered finds the daemon's calls like cli.Sink("kafka", kafka.New), and takes the keys from the constructor's parameter.
func registered(daemon program, kind string) (found []adapter) {
	for _, f := range daemon.files() {
		for node := range ast.Preorder(f.syntax) {
			call, isCall := node.(*ast.CallExpr)
			if !isCall || f.PkgPath != daemonPath || !slices.Contains([]string{"cli." + kind, "config." + kind + "Adapter"}, types.ExprString(call.Fun)) {
				continue
			}
			constructor := f.TypesInfo.TypeOf(call.Args[1]).(*types.Signature)
			found = append(found, adapter{f.text(call.Args[0]), constructor.Params().At(0).Type()})
		}
	}
	return found
}

// boilerplate is what a Config's comment says to programmers alone.
var boilerplate = regexp.MustCompile(`^\w+ configures [^.]*\.|A zero value means the default\.`)

// adapters gives a key that several types share under the first of them.
func (p *page) adapters(k *keyReader, adapters []adapter) {
	firstUnder := map[string]string{}
	for _, each := range adapters {
		p.block("### `%s`", each.name)
		p.block("%s", prose(boilerplate.ReplaceAllString(k.typeComments[each.keys], "")))
		var own [][]string
		var lenders []string
		borrowed := map[string][]string{}
		for _, row := range k.rows(each.keys, "") {
			// What is required stays in sight.
			if lender, known := firstUnder[fmt.Sprint(row)]; known && row[2] != required {
				if parent, _, isNested := strings.Cut(row[0], "."); isNested && slices.Contains(borrowed[lender], parent+"`") {
					continue
				}
				if borrowed[lender] = append(borrowed[lender], row[0]); len(borrowed[lender]) == 1 {
					lenders = append(lenders, lender)
				}
			} else {
				firstUnder[fmt.Sprint(row)], own = each.name, append(own, row)
			}
		}
		p.table(keyHeader, own)
		for _, lender := range lenders {
			p.block("These keys work as for [`%s`](#%[1]s): %s.", lender, strings.Join(borrowed[lender], ", "))
		}
	}
}
