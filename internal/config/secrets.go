package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxSecretSize = 64 << 10

// Secrets has the value of each file that a config names in ${file:PATH}, by its path.
type Secrets map[string]string

// ReadSecret returns the value in a file: its text without a byte order mark or line ends at the end.
// The value is never empty. An error has nothing of the content.
func ReadSecret(path string) (string, error) {
	// Opening a pipe would wait for its writer.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file; name a file that holds the value", path)
	}
	content, err := readAtMost(path, maxSecretSize+1)
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		err = cause.Err
	}
	const fix = "check the path, which starts at the working directory if it is relative, and the file's permissions"
	if errors.Is(err, fs.ErrNotExist) {
		return "", &missingError{cause: fmt.Sprintf("cannot read the file %s: %v", path, err), fix: fix}
	}
	if err != nil {
		return "", fmt.Errorf("cannot read the file %s: %w; %s", path, err, fix)
	}
	if len(content) > maxSecretSize {
		return "", fmt.Errorf("the file %s is larger than 64 KiB; name a file that holds only the value", path)
	}
	content, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	switch value := strings.TrimRight(string(content), "\r\n"); {
	case err != nil, !utf8.ValidString(value), strings.Contains(value, "\x00"):
		return "", fmt.Errorf("the file %s is not text; save the value as UTF-8", path)
	case strings.TrimSpace(value) == "":
		return "", fmt.Errorf("the file %s is empty; write the value into it", path)
	default:
		return value, nil
	}
}

// secretFiles reads each file once, so that all the values of one config agree.
type secretFiles struct {
	// given is used in place of the files that it has.
	given Secrets
	// used has "" for a file that could not be read.
	used Secrets
}

func (f *secretFiles) value(path string) (value string, err error) {
	value = cmp.Or(f.used[path], f.given[path])
	if value == "" {
		value, err = ReadSecret(path)
	}
	if f.used == nil {
		f.used = Secrets{}
	}
	f.used[path] = value
	return value, err
}

// Origin is what a config was made from.
type Origin struct {
	// Secrets must not be changed. After an error it has the files that were reached, with "" for one that could not be read.
	Secrets Secrets

	file      string
	text      []byte
	adapters  Adapters
	lookupEnv func(string) (string, bool)
}

// WithSecrets parses the same text with other values for some of its files. It does not read the config file.
func (o Origin) WithSecrets(changed Secrets) (File, error) {
	secrets := Secrets{}
	maps.Copy(secrets, o.Secrets)
	maps.Copy(secrets, changed)
	o.Secrets = secrets
	return o.parse()
}

// WithText parses another text. A file that both texts name keeps its value if it has none now, or one that the text cannot use.
func (o Origin) WithText(text []byte) (File, error) {
	o.text = text
	changed := o.Secrets.Changed()
	config, err := o.WithSecrets(changed)
	if err != nil && len(changed) > 0 {
		if kept, keptErr := o.parse(); keptErr == nil {
			return kept, nil
		}
	}
	return config, err
}

// Changed reads the files again, and returns those that have another value. It leaves out a file that cannot be read.
func (s Secrets) Changed() Secrets {
	changed := Secrets{}
	for path, before := range s {
		if now, err := ReadSecret(path); err == nil && now != before {
			changed[path] = now
		}
	}
	return changed
}

var quotedText = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`)

// hideSecrets takes out of a complaint about a value whatever it repeats of that value's files.
func (d *decoder) hideSecrets(at place, problem string) string {
	if at.node == nil {
		return problem
	}
	written := at.node.Value
	for _, item := range at.node.Content {
		written += " " + followAlias(item).Value
	}
	for _, mask := range maskPattern.FindAllString(written, -1) {
		reference := d.variables.unmask(mask)
		path, isFile, _ := d.variables.filePath(reference)
		if value := d.variables.files.used[path]; isFile && value != "" {
			problem = hide(problem, value, reference)
		}
	}
	return problem
}

// hide replaces a file's value with the reference to the file. It also finds a quoted piece
// of the value, such as one item of a list, in any letter case.
func hide(problem, value, reference string) string {
	var hidden strings.Builder
	fold := func(text string) string { return strings.ReplaceAll(strings.ToLower(text), "_", "-") }
	hideWhole := func(text string) string {
		if len(value) < 6 { // It would be found inside ordinary words.
			return text
		}
		parts := strings.Split(text, reference)
		for i := range parts {
			parts[i] = strings.ReplaceAll(parts[i], value, reference)
		}
		return strings.Join(parts, reference)
	}
	end := 0
	for _, span := range quotedText.FindAllStringIndex(problem, -1) {
		quoted := problem[span[0]:span[1]]
		text, _ := strconv.Unquote(quoted)
		overlaps := strings.Contains(fold(value), fold(text)) || strings.Contains(fold(text), fold(value))
		if text != "" && overlaps && !strings.Contains(text, reference) {
			hidden.WriteString(hideWhole(problem[end:span[0]]) + strconv.Quote(reference))
			end = span[1]
		}
	}
	return hidden.String() + hideWhole(problem[end:])
}
