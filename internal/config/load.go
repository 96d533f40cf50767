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

// Load reads a file. The error joins an *Error for each fault.
func Load(path string, adapters Adapters) (Config, error) {
	data, err := ReadFile(path)
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return Config{}, &Error{File: path, Problem: fmt.Sprintf("%v; name the config with -c FILE, start one with `relay init --write-config`, or give --source URL and --sink URL", cause.Err)}
	}
	config, err := Parse(path, data, adapters, os.LookupEnv)
	config.Text = data
	return config, err
}

// ReadFile reads no more of a file than Parse needs.
func ReadFile(path string) ([]byte, error) {
	file, err := os.Open(path) //nolint:gosec // The operator names the file.
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxFileSize+1))
}

// Parse reads a file's content. The error joins an *Error for each fault.
func Parse(file string, data []byte, adapters Adapters, lookupEnv func(string) (string, bool)) (Config, error) {
	return Origin{file: file, text: data, adapters: adapters, lookupEnv: lookupEnv}.parse()
}

func (o Origin) parse() (config Config, err error) {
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
	// The parser refuses this line, though it reads such a file well.
	data = versionDirective.ReplaceAll(data, []byte("%YAML 1.1"))
	parser := yaml.NewDecoder(bytes.NewReader(d.variables.mask(data)))
	var root *yaml.Node
	for {
		var document yaml.Node
		if err := parser.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return place{}, syntaxError(file, data, err)
		}
		if content := document.Content[0]; !isNull(content) {
			if root != nil {
				return place{}, &Error{File: file, Line: content.Line, Problem: "a second YAML document; merge it into the first and remove the ---"}
			}
			root = content
		}
	}
	return place{node: root, line: 1}, nil
}

var (
	versionDirective = regexp.MustCompile(`(?m)^%YAML +1\.2`)
	lineInMessage    = regexp.MustCompile(`^line (\d+): `)
)

func syntaxError(file string, data []byte, err error) error {
	message, line := strings.TrimPrefix(err.Error(), "yaml: "), 1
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
	return &Error{File: file, Line: line, Problem: fmt.Sprintf(
		`not valid YAML here or just below: %s; indent with spaces, and put quotes around a value that starts with { or holds ": "`, message)}
}
