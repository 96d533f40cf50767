package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/admin"
	"github.com/relay/relay/internal/term"
)

// routesReport only names routes. The key "routes" is for lists that describe them.
type routesReport struct {
	Names []string `json:"route_names"`
}

// report prints a command's result: the value with --json, and otherwise the lines.
func report[Value any](a *app, value Value, lines ...string) error {
	return reportTo(os.Stdout, a, value, lines...)
}

func reportTo[Value any](output *os.File, a *app, value Value, lines ...string) error {
	if a.json {
		return json.NewEncoder(jsonOutput{output}).Encode(value)
	}
	_, err := fmt.Fprintln(output, strings.Join(lines, "\n"))
	return err
}

// printablef formats a line that may hold text from a database, which a terminal must not obey.
func printablef(format string, arguments ...any) string {
	return term.Printable(fmt.Sprintf(format, arguments...))
}

// reportPreview ends a command that lacks --yes. It prints the value with --json, and returns the lines as a usage error.
func reportPreview[Value any](a *app, value Value, refusal error, lines ...string) error {
	if a.json {
		_ = report(a, value) // The usage error matters more.
	}
	return needsConfirmation(refusal, lines...)
}

// needsConfirmation returns a usage error that ends with what the same command would do with --yes.
func needsConfirmation(refusal error, lines ...string) error {
	last := "Nothing was changed. Add --yes to go ahead."
	if refusal != nil {
		last = fmt.Sprintf("With --yes, that would be refused: %v\nNothing was changed.", refusal)
	}
	return admin.Usagef("%s", strings.Join(append(lines, last), "\n"))
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func countOf[Number int | int64](count Number, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// jsonOutput keeps a terminal from obeying the text in JSON. Each write must be of whole values.
type jsonOutput struct{ file *os.File }

func (o jsonOutput) Write(text []byte) (int, error) {
	if _, err := o.file.Write(format.EscapeJSON(text)); err != nil {
		return 0, err
	}
	return len(text), nil
}

// progressBar returns a function that draws progress on stderr, and one that erases it. With --json nothing is drawn.
func (a *app) progressBar(describe func(admin.Progress) string) (show admin.ProgressFunc, erase func()) {
	bar := &term.Bar{Screen: term.Of(os.Stderr), Output: os.Stderr}
	if a.json {
		return nil, bar.Clear
	}
	return func(progress admin.Progress) { bar.Show(progress.Fraction, describe(progress)) }, bar.Clear
}
