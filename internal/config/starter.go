package config

import (
	"cmp"
	_ "embed"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

//go:embed starter.yaml
var starterTemplate string

const exampleSource = "postgres://localhost:5432/app"

// Starter is a commented config with the routes that Shorthand builds, and with no
// password. The source and the sinks may be empty.
func Starter(source string, sinks []string, adapters Adapters) (string, error) {
	if len(sinks) == 0 {
		sinks = []string{"stdout"}
	}
	if _, err := Shorthand(cmp.Or(source, exampleSource), sinks, adapters); err != nil {
		return "", err
	}
	address := "${DATABASE_URL:-" + exampleSource + "}"
	if source != "" {
		bare, certain := withoutPassword(source)
		if !certain {
			return "", &Error{File: "--source", Problem: "it is not clear where the password ends; percent-encode it, or leave it out"}
		}
		address = text(bare).Value
	}
	var lines []string
	for _, sink := range sinks {
		name, keys, _ := shorthandSink(sink) // Shorthand has accepted it.
		lines = append(lines, fmt.Sprintf("      %s:", name))
		for pair := range slices.Chunk(keys.Content, 2) {
			lines = append(lines, fmt.Sprintf("        %s: %s", pair[0].Value, quoteIfNeeded(pair[1].Value)))
		}
	}
	fill := strings.NewReplacer("@PIPELINE@", shorthandPipeline, "@URL@", quoteIfNeeded(address), "@SINKS@", strings.Join(lines, "\n"))
	return fill.Replace(starterTemplate), nil
}

var plainWord = regexp.MustCompile(`^[a-z][a-z-]*$`)

func quoteIfNeeded(value string) string {
	if plainWord.MatchString(value) && value != "null" {
		return value
	}
	return strconv.Quote(value)
}

// withoutPassword works on the text, since net/url refuses a list of hosts.
func withoutPassword(address string) (bare string, certain bool) {
	scheme, rest, _ := strings.Cut(address, "://")
	rest, query, _ := strings.Cut(rest, "?")
	authority, path, hasPath := strings.Cut(rest, "/")
	if at := strings.LastIndexByte(authority, '@'); at >= 0 {
		user, _, _ := strings.Cut(authority[:at], ":")
		authority = user + authority[at:]
	}
	bare = scheme + "://" + authority
	if hasPath {
		bare += "/" + path
	}
	options := slices.DeleteFunc(strings.Split(query, "&"), func(option string) bool {
		key, _, _ := strings.Cut(option, "=")
		key, err := url.QueryUnescape(key)
		return option == "" || err != nil || strings.Contains(strings.ToLower(key), "password")
	})
	if len(options) > 0 {
		bare += "?" + strings.Join(options, "&")
	}
	// A later @ may follow a password that has a / or a ? in it.
	return bare, !strings.Contains(path+strings.Join(options, ""), "@")
}
