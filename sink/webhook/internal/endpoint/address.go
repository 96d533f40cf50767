package endpoint

import (
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
)

// maxTarget is the length of a path and query that RFC 9110 asks every server to take.
const maxTarget = 8000

// Address is a URL whose path and query may depend on the event. Those, like its user, may be secret.
type Address struct {
	// BasicAuthentication is the header's value for the URL's user, or empty.
	BasicAuthentication string

	// origin is the scheme and the host: all that a message may show.
	origin *url.URL
	target format.Template
	// segments are those of the path, with "x" for each placeholder.
	segments  []string
	templated bool
}

// ParseAddress quotes nothing of the text in an error.
func ParseAddress(text string) (*Address, error) {
	scheme, rest, _ := strings.Cut(text, "://")
	authority, target := rest, ""
	if at := strings.IndexAny(rest, "/?#"); at >= 0 {
		authority, target = rest[:at], rest[at:]
	}
	if strings.ContainsAny(authority, "{}") {
		return nil, errors.New("only the path and the query may hold a placeholder, so that no event can choose the host")
	}
	origin, err := url.Parse(scheme + "://" + authority)
	if err != nil || origin.Scheme != "http" && origin.Scheme != "https" || origin.Hostname() == "" || !isPort(origin.Port()) {
		return nil, errors.New("a URL like https://example.com/hooks is required, with any / ? # or % in its user and password percent-encoded")
	}
	// Otherwise the part of a password before its / or ? would be shown as the host or the port.
	if (origin.User != nil || origin.Port() != "") && strings.Contains(target, "@") {
		return nil, errors.New("an @ after a user or a port looks like the end of a password; " +
			"percent-encode the password, and write any other @ as %40")
	}
	a := &Address{origin: &url.URL{Scheme: origin.Scheme, Host: origin.Host}}
	if user := origin.User; user != nil {
		password, _ := user.Password()
		a.BasicAuthentication = "Basic " + base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password))
	}
	if !strings.HasPrefix(target, "/") {
		target = "/" + target
	}
	if a.target, err = format.ParseTemplate(target); err != nil {
		return nil, errors.New("has a brace that is not part of {aggregate_type}, {event_type} or {header.NAME}; write any other as %7B or %7D")
	}
	// net/url would encode such a path afresh, and turn a value's %2F back into a slash.
	sample := a.target.Sample("x")
	parsed, err := url.Parse(a.String() + sample)
	if err != nil || parsed.RequestURI() != sample || len(sample) > maxTarget ||
		strings.ContainsFunc(sample, func(char rune) bool { return char <= ' ' || char > '~' }) {
		return nil, fmt.Errorf("its path and query must be percent-encoded, have no #fragment, and take at most %d bytes", maxTarget)
	}
	_, fixed := a.target.Literal()
	a.templated = !fixed
	a.segments = segmentsOf(sample)
	return a, nil
}

func isPort(text string) bool {
	_, err := strconv.ParseUint(text, 10, 16)
	return err == nil || text == ""
}

func segmentsOf(target string) []string {
	path, _, _ := strings.Cut(target, "?")
	return strings.Split(path, "/")
}

// String is safe to show.
func (a *Address) String() string { return a.origin.String() }

// Secure reports whether the scheme is https.
func (a *Address) Secure() bool { return a.origin.Scheme == "https" }

func (a *Address) hostPort() string {
	usual := "80"
	if a.Secure() {
		usual = "443"
	}
	return net.JoinHostPort(a.origin.Hostname(), cmp.Or(a.origin.Port(), usual))
}

// resolve returns an event's whole URL, and the part of it that the event chose.
func (a *Address) resolve(event *relay.Event) (whole, chosen string, err error) {
	target, chosen, err := a.target.Escaped(event)
	if err != nil {
		return "", "", err
	}
	if len(target) > maxTarget {
		return "", "", fmt.Errorf("its URL's path and query would take %d bytes, and the limit is %d", len(target), maxTarget)
	}
	for i, segment := range segmentsOf(target) {
		if segment != a.segments[i] && changesPathDepth(segment) {
			return "", "", fmt.Errorf("its values %.200s would put an empty, . or .. segment in the URL's path", chosen)
		}
	}
	return a.String() + target, chosen, nil
}

// changesPathDepth finds an empty, . or .. segment. It looks inside the escapes, since some servers decode a path before they clean it.
func changesPathDepth(segment string) bool {
	decoded, _ := url.PathUnescape(segment) // Every escape has been checked, or made here.
	parts := strings.FieldsFunc(decoded, func(char rune) bool { return char == '/' || char == '\\' || char == ';' })
	return len(parts) == 0 || slices.Contains(parts, ".") || slices.Contains(parts, "..")
}
