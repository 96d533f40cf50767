package config

import (
	"net/url"
	"regexp"
	"strings"
)

var (
	// urlStart matches up to the end of the last scheme in a URL, or in a list of URLs with commas between them.
	urlStart = regexp.MustCompile(`(?s)^\s*(?:[A-Za-z][\w+.:-]*://.*,\s*)?([A-Za-z][\w+.:-]*)://`)
	// keywordsBefore matches the whole parameters at the start of a libpq keyword string, and then the next one's name.
	keywordsBefore = regexp.MustCompile(
		`(?s)^(?:\s*[\w.:-]+\s*=\s*(?:'(?:[^'\\]|\\.)*'|(?:[^\s'\\]|\\.)(?:[^\s\\]|\\.)*\s))*\s*[\w.:-]+\s*=\s*`)
	// openValue matches the start of a keyword's value, with or without a quote.
	openValue      = regexp.MustCompile(`(?s)^(?:'(?:[^'\\]|\\.)*|(?:[^\s'\\]|\\.)(?:[^\s\\]|\\.)*)?$`)
	keywordSpecial = regexp.MustCompile(`[\s\v'\\]`)
	// semicolonList matches the start of Npgsql's and PDO's form, and listValueStart a text that ends where a value of it begins.
	semicolonList  = regexp.MustCompile(`^[\w: ]+=(?:[^=;']*|'');`)
	listValueStart = regexp.MustCompile(`(?:^|;)[\w: ]+=\s*(["']?)$`)
)

// escapeFor writes a file's value so that it stays one part of the URL or connection string around it.
// before and after are the text on each side. Anywhere else, the value is left as it is.
func escapeFor(key, before, value, after string) string {
	switch match := urlStart.FindStringSubmatch(before); {
	case match != nil:
		return escapeInURL(match[1], before[len(match[0]):], value, after)
	case key != "url":
		return value
	case semicolonList.MatchString(before + after):
		return escapeInList(before, value, after)
	}
	return escapeInKeywords(before, value, after)
}

func escapeInKeywords(before, value, after string) string {
	start := keywordsBefore.FindString(before)
	begun := before[len(start):]
	if start == "" || !openValue.MatchString(begun) {
		return value
	}
	value = keywordSpecial.ReplaceAllString(value, `\$0`)
	// Without quotes, a space at the end of the string would be trimmed, and a semicolon could make it look like a list.
	if begun == "" && (after == "" || strings.TrimLeft(after, " \t\r\n") != after) {
		return "'" + value + "'"
	}
	return value
}

// escapeInList handles a file that is a whole value in Host=db;Password=secret.
func escapeInList(before, value, after string) string {
	switch match := listValueStart.FindStringSubmatch(before); {
	case match == nil:
		return value
	case match[1] != "":
		return strings.ReplaceAll(value, match[1], match[1]+match[1])
	case after == "" || strings.HasPrefix(strings.TrimSpace(after), ";"):
		return `"` + strings.ReplaceAll(value, `"`, `""`) + `"`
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
