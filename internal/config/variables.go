package config

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// variables expands ${VAR}, ${VAR:-default} and ${file:PATH} in two steps. Before parsing, each
// reference is masked by a plain word, so that its braces are not taken for YAML.
// After parsing, words in values are replaced, so that a variable's content is
// never taken for YAML and a reference in a comment is never looked up.
type variables struct {
	lookup     func(string) (string, bool)
	references []string
	files      secretFiles
}

const maxFilesInValue = 32

// The masks are made of private-use characters, which no config has a use for.
const maskOpen, maskClose = "\U000F0001", "\U000F0002"

var (
	// A default may hold one level of braces, as a topic's template does.
	referencePattern = regexp.MustCompile(`\$?\$\{(?:[^{}\r\n]|\{[^{}\r\n]*\})*\}`)
	maskPattern      = regexp.MustCompile(maskOpen + `\d+` + maskClose)
	variableName     = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)
)

func (v *variables) mask(text []byte) []byte {
	return referencePattern.ReplaceAllFunc(text, func(reference []byte) []byte {
		v.references = append(v.references, string(reference))
		return fmt.Appendf(nil, "%s%d%s", maskOpen, len(v.references)-1, maskClose)
	})
}

func (v *variables) replace(text string, with func(reference string) string) string {
	return maskPattern.ReplaceAllStringFunc(text, func(mask string) string {
		index, err := strconv.Atoi(mask[len(maskOpen) : len(mask)-len(maskClose)])
		if err != nil || index >= len(v.references) {
			return mask
		}
		return with(v.references[index])
	})
}

// unmask returns a value as it was written.
func (v *variables) unmask(text string) string {
	return v.replace(text, func(reference string) string { return reference })
}

// expand replaces the references in the value of a key. $${ is a literal ${.
func (v *variables) expand(key, text string) (string, error) {
	if strings.Contains(strings.ReplaceAll(text, "$${", ""), "${") {
		return "", errBadReference
	}
	text = strings.ReplaceAll(text, "$${", "${")
	// Files come second, since how a file's value is escaped depends on the text around it, which a variable may supply.
	type file struct {
		// offset is where the value goes in rest, which is the text without its files.
		offset int
		value  string
	}
	var files []file
	var failures []error
	var rest strings.Builder
	end := 0
	for _, span := range maskPattern.FindAllStringIndex(text, -1) {
		rest.WriteString(text[end:span[0]])
		end = span[1]
		reference := v.unmask(text[span[0]:end])
		path, isFile, err := v.filePath(reference)
		var value string
		switch {
		case err != nil:
		case isFile:
			value, err = v.files.value(path)
			files = append(files, file{rest.Len(), value})
		default:
			value, err = v.variable(reference)
			rest.WriteString(value)
		}
		if err != nil && len(failures) < maxFaults {
			failures = append(failures, err)
		}
		if len(files) > maxFilesInValue {
			return "", fmt.Errorf("names more than %d files; put the whole value in one", maxFilesInValue)
		}
	}
	if failures != nil {
		return "", errors.Join(failures...)
	}
	around := rest.String() + text[end:]
	expanded := ""
	end = 0
	for _, each := range files {
		expanded += around[end:each.offset]
		end = each.offset
		expanded += escapeFor(key, expanded, each.value, around[end:])
	}
	return expanded + around[end:], nil
}

// variable follows the shell: a default also stands in for an empty variable.
func (v *variables) variable(reference string) (string, error) {
	if !strings.HasPrefix(reference, "${") {
		return strings.TrimPrefix(reference, "$"), nil
	}
	name, fallback, hasFallback := strings.Cut(reference[2:len(reference)-1], ":-")
	if !variableName.MatchString(name) || strings.Contains(fallback, "${") {
		return "", errBadReference
	}
	value, set := v.lookup(name)
	switch {
	case value == "" && hasFallback:
		return fallback, nil
	case !set:
		return "", &missingError{
			cause: fmt.Sprintf("the environment variable %s is not set", name),
			fix:   fmt.Sprintf("set it, or give a default with ${%s:-value}", name),
		}
	}
	return value, nil
}

// filePath reads ${file:PATH}, whose path may have variables. ${file:-default} is the variable "file".
func (v *variables) filePath(reference string) (path string, isFile bool, err error) {
	path, isFile = strings.CutPrefix(reference, "${file:")
	if !isFile || strings.HasPrefix(path, "-") {
		return "", false, nil
	}
	path = referencePattern.ReplaceAllStringFunc(strings.TrimSpace(strings.TrimSuffix(path, "}")), func(inner string) string {
		value, innerErr := v.variable(inner)
		err = cmp.Or(err, innerErr)
		return value
	})
	if path == "" {
		err = cmp.Or(err, errBadReference)
	}
	return path, true, err
}

var errBadReference = errors.New("a malformed variable; write ${NAME}, ${NAME:-default} or ${file:PATH}, or $${ for a literal ${")
