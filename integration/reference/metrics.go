package reference

import (
	"go/ast"
	"go/types"
	"slices"
	"strings"
)

// metric is a definition: a relay.Metric, or the options of a Prometheus collector.
type metric struct {
	name, kind, help string
	labels           []string
	section          string
}

type section struct {
	path, title string
	// routed is set if the registerer adds the label "route".
	routed bool
}

// sections are in the page's order. A metric belongs to the first whose path begins its package's.
var sections = []section{
	{module + "/internal/route", "Of each route", true},
	{module + "/internal/health", "Of each route's problems", true},
	{module + "/source/postgres", "Of a route that reads Postgres", true},
	{module + "/source/dynamostreams", "Of a route that reads DynamoDB", true},
	{module, "Of the process", false},
}

func metricsPage(daemon program) (string, error) {
	p := newPage("Metrics", "the metrics' definitions")
	p.block("What `/metrics` serves, besides the standard Go and process metrics. A source's metrics appear once it has reported them, " +
		"and its gauges only on the route's leader. [Alerts and runbook](../runbook.md) has rules and a dashboard for them.")
	var all []metric
	for _, f := range daemon.files() {
		all = append(all, p.definitions(f)...)
	}
	slices.SortFunc(all, func(a, b metric) int { return strings.Compare(a.name, b.name) })
	for _, section := range sections {
		var rows [][]string
		for _, each := range all {
			if each.section == section.title {
				rows = append(rows, []string{code(each.name), each.kind, strings.Join(each.labels, ", "), prose(each.help)})
			}
		}
		if len(rows) > 0 {
			p.block("## %s", section.title)
			p.table([]string{"Metric", "Type", "Labels", "Meaning"}, rows)
		}
	}
	return p.result()
}

func (p *page) definitions(f file) (found []metric) {
	section := sections[slices.IndexFunc(sections, func(s section) bool { return strings.HasPrefix(f.PkgPath, s.path) })]
	ast.PreorderStack(f.syntax, nil, func(node ast.Node, stack []ast.Node) bool {
		literal, isLiteral := node.(*ast.CompositeLit)
		if !isLiteral {
			return true
		}
		typeName := f.TypesInfo.TypeOf(literal).String()
		kind, isPrometheus := strings.CutPrefix(typeName, "github.com/prometheus/client_golang/prometheus.")
		kind, isOptions := strings.CutSuffix(kind, "Opts")
		name, help := member(literal, "Name"), member(literal, "Help")
		if typeName != module+".Metric" && (!isPrometheus || !isOptions) {
			return true
		}
		if _, passedOn := name.(*ast.SelectorExpr); passedOn && f.text(name) == "" {
			return false // The route registering a source's relay.Metric.
		}
		for _, bound := range f.bindings(name, stack) {
			each := metric{name: bound(name), kind: strings.ToLower(kind), help: bound(help), section: section.title}
			if !isPrometheus {
				each.kind = map[bool]string{true: "counter", false: "gauge"}[strings.HasSuffix(each.name, "_total")]
			}
			if section.routed {
				each.labels = []string{code("route")}
			}
			for _, label := range f.labelsBeside(stack) {
				each.labels = append(each.labels, code(bound(label)))
			}
			if each.name == "" || slices.Contains(each.labels, code("")) {
				p.faults = append(p.faults, f.errorf(literal.Pos(), "a metric's name and labels must be constants, here or in the calls of a helper in this file"))
			} else if each.help == "" {
				p.faults = append(p.faults, f.errorf(literal.Pos(), "metric %s has no description; give it a Help", each.name))
			}
			found = append(found, each)
		}
		return false
	})
	return found
}

func member(literal *ast.CompositeLit, name string) ast.Expr {
	for _, element := range literal.Elts {
		if pair, keyed := element.(*ast.KeyValueExpr); keyed && types.ExprString(pair.Key) == name {
			return pair.Value
		}
	}
	return nil
}

// labelsBeside finds the list in NewCounterVec(options, []string{...}), or in the variable that stands there.
func (f file) labelsBeside(stack []ast.Node) []ast.Expr {
	call, isCall := stack[len(stack)-1].(*ast.CallExpr)
	if !isCall || !strings.HasSuffix(types.ExprString(call.Fun), "Vec") {
		return nil
	}
	labels := call.Args[1]
	if variable := f.object(labels); variable != nil {
		for node := range ast.Preorder(f.syntax) {
			if assignment, assigns := node.(*ast.AssignStmt); assigns && len(assignment.Lhs) == len(assignment.Rhs) {
				if at := slices.IndexFunc(assignment.Lhs, func(name ast.Expr) bool { return name.Pos() == variable.Pos() }); at >= 0 {
					labels = assignment.Rhs[at]
				}
			}
		}
	}
	if list, isLiteral := labels.(*ast.CompositeLit); isLiteral {
		return list.Elts
	}
	return call.Args[1:]
}

// bindings are the ways to evaluate a definition: as it stands, or once for each call of the helper that holds it.
func (f file) bindings(name ast.Expr, stack []ast.Node) (found []func(ast.Expr) string) {
	if helper := f.enclosingFunction(stack); f.text(name) == "" && helper != nil {
		parameters := slices.Collect(helper.Type().(*types.Signature).Params().Variables())
		for node := range ast.Preorder(f.syntax) {
			if call, isCall := node.(*ast.CallExpr); isCall && f.object(call.Fun) == helper {
				found = append(found, func(expression ast.Expr) string {
					if at := slices.IndexFunc(parameters, func(v *types.Var) bool { return f.object(expression) == v }); at >= 0 {
						expression = call.Args[at]
					}
					return f.text(expression)
				})
			}
		}
	}
	if found == nil {
		return append(found, f.text)
	}
	return found
}

// enclosingFunction is the innermost, if it is declared or assigned to a variable.
func (f file) enclosingFunction(stack []ast.Node) types.Object {
	for i, node := range slices.Backward(stack) {
		switch node := node.(type) {
		case *ast.FuncDecl:
			return f.object(node.Name)
		case *ast.FuncLit:
			if assignment, assigned := stack[i-1].(*ast.AssignStmt); assigned && len(assignment.Lhs) == 1 {
				return f.object(assignment.Lhs[0])
			}
			return nil
		}
	}
	return nil
}

func (f file) object(expression ast.Expr) types.Object {
	if name, isName := expression.(*ast.Ident); isName {
		return f.TypesInfo.ObjectOf(name)
	}
	return nil
}
