package pgdb

import (
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// pair is a parameter as a connection string has it.
type pair struct {
	key, value string
	// afterPassword is set if the pair may be the rest of a password whose punctuation was not escaped.
	afterPassword bool
}

const urlForm = "postgres://user:password@host:5432/database" //nolint:gosec // An example for error messages.

// No error of this file quotes the string, since any part of a misread string may be a password.
var (
	errUnreadable = errors.New("cannot be read; write it as " + urlForm + ", and percent-encode any punctuation in the password and any other @")
	errKeywords   = errors.New("cannot be read; write it as " + urlForm + ", or as host=HOST port=5432 user=USER password='PASSWORD' dbname=DATABASE")
	errNoHost     = errors.New("names no host; write it as " + urlForm)
)

var (
	// pastedPrefix matches what is copied along with a string from a shell or an .env file.
	pastedPrefix = regexp.MustCompile(`^(?:psql\s+(?:-d\s+)?|(?:export\s+)?[A-Z0-9_]*(?:URL|URI|DSN|CONNECTION|STRING)[A-Z0-9_]*\s*=\s*)`)
	// urlScheme matches libpq's schemes, and those of JDBC, R2DBC, SQLAlchemy, Django, Ecto and Doctrine.
	urlScheme = regexp.MustCompile(`(?i)^(jdbc:|r2dbc:(?:pool:)?)?(?:postgres|postgresql|postgis|ecto|pgsql|pdo[-_]pgsql)(?:\+\w+)?://`)
	keyword   = regexp.MustCompile(`^[\w.-]+$`)
	// listStart matches the first entry of a list with semicolons, as Npgsql and PDO write it.
	listStart = regexp.MustCompile(`^[\w ]+=[^=;']*;`)
)

// splitString returns the parameters of a connection string, in the order in which they are written.
func splitString(text string) ([]pair, error) {
	text = unquote(text)
	text = unquote(text[len(pastedPrefix.FindString(text)):])
	if text == "" || strings.Contains(text, "\x00") {
		return nil, errUnreadable
	}
	if scheme := urlScheme.FindStringSubmatch(text); scheme != nil {
		return splitURL(text[len(scheme[0]):], strings.EqualFold(scheme[1], "jdbc:"))
	}
	if list, isPDO := strings.CutPrefix(text, "pgsql:"); isPDO {
		if strings.Contains(list, ";") {
			return splitList(list)
		}
		text = list
	}
	pairs, err := splitKeywords(text)
	// Among keywords, only a password is likely to have a semicolon. It is then followed by the host.
	if listStart.MatchString(text) && (err != nil || pairs[0].key != "password" || !namesHost(pairs)) {
		return splitList(text)
	}
	return pairs, err
}

func unquote(text string) string {
	text = strings.Trim(text, spaces+"\uFEFF")
	if last := len(text) - 1; last > 0 && text[0] == text[last] && strings.IndexByte("'\"`", text[0]) >= 0 {
		return strings.Trim(text[1:last], spaces)
	}
	return text
}

func namesHost(pairs []pair) bool {
	return slices.ContainsFunc(pairs, func(p pair) bool { return libpqName(p.key) == "host" || libpqName(p.key) == "hostaddr" })
}

// appendPair is for pairs that are written as key=value.
func appendPair(pairs []pair, key, value string) []pair {
	return append(pairs, pair{key, value, slices.ContainsFunc(pairs, func(p pair) bool { return isSecret(libpqName(p.key)) })})
}

// splitURL takes what follows the scheme, and reads it by libpq's rules.
func splitURL(rest string, jdbc bool) (pairs []pair, err error) {
	unreadable := hasStrayAt(rest)
	decode := func(raw string) string {
		raw = strings.Trim(raw, " ")
		text, err := url.PathUnescape(raw)
		unreadable = unreadable || err != nil || strings.Contains(raw, " ") || strings.Contains(text, "\x00")
		return text
	}
	add := func(key, raw string) {
		if raw != "" {
			pairs = append(pairs, pair{key: key, value: decode(raw)})
		}
	}
	if login, after, found := strings.Cut(rest, "@"); found && !strings.Contains(login, "/") {
		user, password, _ := strings.Cut(login, ":")
		add("user", user)
		add("password", password)
		rest = after
	}
	rest, query, _ := strings.Cut(rest, "?")
	addresses, database, _ := strings.Cut(rest, "/")
	var hosts, ports []string
	for address := range strings.SplitSeq(addresses, ",") {
		host, port, _ := strings.Cut(address, ":")
		if bracketed, isIPv6 := strings.CutPrefix(address, "["); isIPv6 {
			var closed bool
			host, port, closed = strings.Cut(bracketed, "]")
			unreadable = unreadable || !closed || host == "" || port != "" && port[0] != ':'
			port = strings.TrimPrefix(port, ":")
		}
		hosts = append(hosts, host)
		ports = append(ports, port)
	}
	add("host", strings.Join(hosts, ","))
	add("port", strings.Join(ports, ","))
	add("dbname", database)
	if strings.Contains(database, "=") && strings.ContainsAny(database, "&;") {
		return nil, errors.New("has parameters in the database's name; write them as " + urlForm + "?name=value&name=value")
	}

	var options []pair
	for option := range strings.SplitSeq(query, "&") {
		if option == "" {
			continue
		}
		key, value, found := strings.Cut(option, "=")
		if jdbc || key == "options" && strings.HasPrefix(value, "-c+") {
			value = strings.ReplaceAll(value, "+", "%20")
		}
		unreadable = unreadable || !found || strings.Contains(value, "=") && key != "options" && !isSecret(key)
		options = appendPair(options, decode(key), decode(value))
	}
	switch {
	case unreadable:
		return nil, errUnreadable
	case jdbc && !namesHost(pairs):
		return nil, errNoHost
	case jdbc:
		options = withJDBCVerification(options)
	}
	return append(pairs, options...), nil
}

// withJDBCVerification keeps the meaning of ssl=true, with which JDBC checks the server's certificate and libpq does not.
func withJDBCVerification(options []pair) []pair {
	if slices.ContainsFunc(options, func(p pair) bool { return libpqName(p.key) == "sslmode" || isNonValidatingFactory(p) }) {
		return options
	}
	if slices.ContainsFunc(options, func(p pair) bool { return p.key == "ssl" && strings.EqualFold(p.value, "true") }) {
		return append(options, pair{key: "sslmode", value: "verify-full"})
	}
	return options
}

// optionsWithAt are those whose values often have an @ of their own.
var optionsWithAt = []string{"user", "password", "sslpassword", "host", "dbname", "application_name", "fallback_application_name"}

// hasStrayAt reports a URL whose password may not end where libpq's rules end it: at the first @, unless
// a / comes before that. Its pieces would be taken for a host, a port or a database, which errors show.
func hasStrayAt(rest string) bool {
	if login, after, found := strings.Cut(rest, "@"); found && !strings.Contains(login, "/") {
		// With no path, even an @ in an option ends the login, as in postgres://host?password=p@ss.
		_, options, _ := strings.Cut(login, "?")
		for option := range strings.SplitSeq(options, "&") {
			if key, _, found := strings.Cut(option, "="); found && libpqName(key) != "" {
				return true
			}
		}
		rest = after
	}
	address, options, _ := strings.Cut(rest, "?")
	return strings.Contains(address, "@") || slices.ContainsFunc(strings.Split(options, "&"), func(option string) bool {
		key, _, _ := strings.Cut(option, "=")
		return strings.Contains(option, "@") && !slices.Contains(optionsWithAt, libpqName(key))
	})
}

var (
	// keywordPair matches one key=value of libpq's form. Its groups are the key, the spaces after the =, and the quoted or bare value.
	keywordPair = regexp.MustCompile(`(?s)^[` + spaces + `]*([\w.-]+)[` + spaces + `]*=([` + spaces + `]*)` +
		`(?:'((?:\\.|[^'\\])*)'|((?:\\.|[^\\` + spaces + `])*)\\?)[` + spaces + `]*`)
	// listPair matches one key=value of a list. Its groups are the key, and the value in double quotes, in single quotes, or bare.
	listPair = regexp.MustCompile(`^([\w. -]+)=[` + spaces + `]*(?:"((?:[^"]|"")*)"|'((?:[^']|'')*)'|([^;]*))`)
	// backslashEscape matches an escaped character in a keyword's value, or in the parameter options.
	backslashEscape = regexp.MustCompile(`(?s)\\(.)`)
)

// splitKeywords reads libpq's key=value form. It returns at least one pair, or an error.
func splitKeywords(text string) (pairs []pair, err error) {
	for text != "" || pairs == nil {
		match := keywordPair.FindStringSubmatch(text)
		if match == nil {
			return nil, errKeywords
		}
		key, spacing, quoted, bare := match[1], match[2], match[3], match[4]
		// libpq would take the next parameter for the value of an empty one, as in "password= host=db".
		if next, _, found := strings.Cut(bare, "="); found && spacing != "" && keyword.MatchString(next) && libpqName(next) != "" {
			return nil, errors.New("has a parameter with no value before " + libpqName(next) + "; give it one, or write '' for an empty value")
		}
		if strings.HasPrefix(bare, "'") { // The quote is not closed.
			return nil, errKeywords
		}
		pairs = appendPair(pairs, key, backslashEscape.ReplaceAllString(quoted+bare, "$1"))
		text = text[len(match[0]):]
	}
	return pairs, nil
}

// splitList reads the form Host=db;Port=5432. A value may be in quotes, within which a doubled quote stands for one.
func splitList(text string) (pairs []pair, err error) {
	const separators = spaces + ";"
	for text = strings.TrimLeft(text, separators); text != ""; text = strings.TrimLeft(text, separators) {
		match := listPair.FindStringSubmatch(text)
		if match == nil || strings.HasPrefix(match[4], `"`) || strings.HasPrefix(match[4], "'") {
			return nil, errKeywords
		}
		value := strings.ReplaceAll(match[2], `""`, `"`) + strings.ReplaceAll(match[3], "''", "'") + strings.TrimRight(match[4], spaces)
		pairs = appendPair(pairs, strings.TrimSpace(match[1]), value)
		text = text[len(match[0]):]
	}
	if !namesHost(pairs) {
		return nil, errNoHost
	}
	return pairs, nil
}
