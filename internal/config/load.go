package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/relay/relay/internal/spec"
)

const maxFileSize = 1 << 20

// Error is a fault in the configuration.
type Error struct {
	File string
	// Line is 0 if the fault has none.
	Line int
	// Key is the dotted path to the key, if the fault has one.
	Key     string
	Problem string

	// unchecked marks a value that CheckWithoutSecrets passes over.
	unchecked bool
}

func (e *Error) Error() string {
	where := e.File
	if e.Line > 0 {
		where += ":" + strconv.Itoa(e.Line)
	}
	if e.Key != "" {
		where += ": " + e.Key
	}
	return where + ": " + e.Problem
}

// Load reads a file. The error joins an *Error for each fault. If the file cannot be read, the error ends with unreadableFix.
func Load(path string, adapters Adapters, unreadableFix string) (File, error) {
	data, err := readConfig(path, unreadableFix)
	if err != nil {
		return File{}, err
	}
	config, err := Parse(path, data, adapters, os.LookupEnv)
	config.Text = data
	return config, err
}

func readConfig(path, unreadableFix string) ([]byte, error) {
	data, err := ReadFile(path)
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, &Error{File: path, Problem: fmt.Sprintf("%v; %s", cause.Err, unreadableFix)}
	}
	return data, err
}

// ReadFile reads no more of a file than Parse needs.
func ReadFile(path string) ([]byte, error) { return readAtMost(path, maxFileSize+1) }

func readAtMost(path string, size int64) ([]byte, error) {
	file, err := os.Open(path) //nolint:gosec // The operator names the file.
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, size))
}

// Parse reads a file's content. The error joins an *Error for each fault.
func Parse(file string, data []byte, adapters Adapters, lookupEnv func(string) (string, bool)) (File, error) {
	return Origin{file: file, text: data, adapters: adapters, lookupEnv: lookupEnv}.parse()
}

func (o Origin) parse() (config File, err error) {
	d := &decoder{file: o.file, adapters: o.adapters, variables: variables{lookup: o.lookupEnv, files: secretFiles{given: o.Secrets}}}
	root, err := d.parse(o.text)
	if err == nil {
		config, err = d.config(root)
	}
	o.Secrets = d.variables.files.used
	config.Origin = o
	return config, err
}

func (d *decoder) parse(data []byte) (place, error) {
	file := d.file
	if len(data) > maxFileSize {
		return place{}, &Error{File: file, Problem: "larger than 1 MiB; split it over several files and processes"}
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return place{}, &Error{File: file, Problem: "not text; save it as UTF-8"}
	}
	// The parser refuses the directive "%YAML 1.2", though it reads such a file well.
	data = versionDirective.ReplaceAll(data, []byte("%YAML 1.1"))
	parser := yaml.NewDecoder(bytes.NewReader(d.variables.mask(data)))
	var root *yaml.Node
	for {
		var document yaml.Node
		err := parser.Decode(&document)
		if errors.Is(err, io.EOF) {
			return place{node: root, line: 1}, nil
		}
		if err != nil {
			return place{}, syntaxError(file, data, err)
		}
		content := document.Content[0]
		if isNull(content) {
			continue
		}
		if root != nil {
			const problem = "a second YAML document; merge it into the first and remove the ---"
			return place{}, &Error{File: file, Line: content.Line, Problem: problem}
		}
		root = content
	}
}

var (
	versionDirective = regexp.MustCompile(`(?m)^%YAML +1\.2`)
	lineInMessage    = regexp.MustCompile(`^line (\d+): `)
)

func syntaxError(file string, data []byte, err error) error {
	// The parser has no error types, so its message is all there is to go by.
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	line := 1
	if match := lineInMessage.FindStringSubmatch(message); match != nil {
		line, _ = strconv.Atoi(match[1]) // Digits, and no more lines than bytes.
		message = message[len(match[0]):]
	} else if strings.Contains(message, "UTF-8") || strings.Contains(message, "control characters") {
		return &Error{File: file, Problem: message + "; save the file as UTF-8 text"}
	} else if strings.HasPrefix(message, "unknown anchor") {
		// The name is left out: it may be a password that starts with a star.
		return &Error{File: file, Problem: "a value starts with * but names no anchor; put it in quotes, or define the anchor above it"}
	}
	if pasted := pastedTextError(file, data, line); pasted != nil {
		return pasted
	}
	const fix = `indent with spaces, and put quotes around a value that starts with { or holds ": "`
	return &Error{File: file, Line: line, Problem: "not valid YAML here or just below: " + message + "; " + fix}
}

// pastedText lists what copying from a web page or a chat leaves in a file, and the YAML parser refuses without naming it.
var pastedText = []struct {
	pattern *regexp.Regexp
	problem string
}{
	{regexp.MustCompile("^(```|~~~)"), "this line is a Markdown code fence; remove it, and the one at the end"},
	{regexp.MustCompile(`^ *\t\s*[^\s#]`), "this line is indented with a tab; indent with spaces"},
	{regexp.MustCompile(`^ *(-|[\w.-]+:)?[\x{A0}\x{202F}\x{3000}]`),
		"this line has a no-break or wide space, which looks like a plain one; type the spaces again"},
}

// pastedTextError names such a cause of a syntax error, or is nil. The parser's line may be a little off.
func pastedTextError(file string, data []byte, reported int) error {
	const slack = 2
	number := 0
	for line := range bytes.Lines(data) {
		number++
		for _, known := range pastedText {
			if number >= reported-slack && number <= reported+slack && known.pattern.Match(line) {
				return &Error{File: file, Line: number, Problem: "not valid YAML: " + known.problem}
			}
		}
	}
	return nil
}

// Names lists a file's sinks and targets, each as "pipeline/name". It does its best
// with a file that is not valid, or whose variables are not set.
func Names(data []byte) (routes, targets []string) {
	d := &decoder{}
	list := func(pipeline place, key string) (names []string) {
		for _, entry := range d.named(pipeline, key, "") {
			if name := pipeline.key + "/" + entry.key; spec.IsRouteName(name) {
				names = append(names, name)
			}
		}
		return names
	}
	root, _ := d.parse(data)
	for _, pipeline := range d.named(root, "pipelines", "") {
		routes = append(routes, list(pipeline, "sinks")...)
		targets = append(targets, list(pipeline, "targets")...)
	}
	return routes, targets
}
