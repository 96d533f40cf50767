package config

import (
	"net/url"
	"regexp"
	"strings"
)

var (
	// urlStart matches up to the end of the last scheme in a URL, or in a list of URLs with commas between them.
	urlStart = regexp.MustCompile(`(?s)^\s*(?:[A-Za-z][A-Za-z0-9+.:-]*://.*,\s*)?([A-Za-z][A-Za-z0-9+.:-]*)://`)
	// openKeyword matches a libpq keyword string that ends within a value, or just before one.
	openKeyword = regexp.MustCompile(`(?s)^(?:\s*\w+\s*=\s*(?:'(?:[^'\\]|\\.)*'|(?:[^\s'\\]|\\.)(?:[^\s\\]|\\.)*\s))*` +
		`\s*\w+\s*=\s*(?:'(?:[^'\\]|\\.)*|(?:[^\s'\\]|\\.)(?:[^\s\\]|\\.)*)?$`)
	keywordSpecial = regexp.MustCompile(`[\s\v'\\]`)
)

// escapeFor writes a file's value so that it stays one part of the URL or keyword string around it.
// before and after are the text on each side. Anywhere else, the value is left as it is.
func escapeFor(key, before, value, after string) string {
	if match := urlStart.FindStringSubmatch(before); match != nil {
		return escapeInURL(match[1], before[len(match[0]):], value, after)
	}
	if key == "url" && openKeyword.MatchString(before) {
		return keywordSpecial.ReplaceAllString(value, `\$0`)
	}
	return value
}

// escapeInURL takes in before what follows "://".
func escapeInURL(scheme, before, value, after string) string {
	if _, query, inQuery := strings.Cut(before, "?"); inQuery {
		if !strings.Contains(query[strings.LastIndexByte(query, '&')+1:], "=") {
			return value // The file has whole parameters.
		}
		return percentEncode(value)
	}
	if strings.Contains(before, "/") {
		segments := strings.Split(value, "/")
		for i, segment := range segments {
			segments[i] = strings.ReplaceAll(url.PathEscape(segment), "@", "%40")
		}
		return strings.Join(segments, "/")
	}
	if end := strings.IndexAny(after, "@/?"); end < 0 || after[end] != '@' {
		return value // The file has the host, and perhaps more.
	}
	// A file that is the whole login may be "user:password". For NATS it is a token, which may have a colon of its own.
	user, password, hasColon := strings.Cut(value, ":")
	if hasColon && before == "" && after[0] == '@' && (strings.Contains(scheme, "postgres") || strings.HasPrefix(scheme, "http")) {
		return percentEncode(user) + ":" + percentEncode(password)
	}
	return percentEncode(value)
}

// percentEncode does not write a space as "+", which libpq would keep.
func percentEncode(value string) string {
	return strings.ReplaceAll(url.QueryEscape(value), "+", "%20")
}
