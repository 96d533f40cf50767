package config

import (
	"net/url"
	"regexp"
	"strings"

	"github.com/relay/relay/internal/identity"
)

// The names of the query parameters that hold a secret. One of the second kind does so only if its value is long.
var (
	secretParameter      = regexp.MustCompile(`(?i)(token|secret|password|signature|api[-_]?key)$|^(sig|auth)$`)
	maybeSecretParameter = regexp.MustCompile(`(?i)key$|^code$`)
)

// login is a fingerprint's Login. One webhook URL or NATS subject may lead to another account for each login.
// A password is left out, since its user says whose account it is.
func (d *decoder) login(sink place, f identity.Fingerprint) string {
	var users, tokens []string
	switch f.Sink {
	case "webhook":
		_, tokens = cutQueryTokens(d.word(sink, "url"))
		if authorization := d.word(sink, "authorization"); authorization != "" {
			tokens = append(tokens, authorization)
		}
	case "nats":
		users = d.words(sink, "credentials_file")
	default:
		return ""
	}
	for _, address := range d.words(sink, "url") {
		parsed, err := url.Parse(address)
		if err != nil || parsed.User == nil {
			continue
		}
		user := parsed.User.Username()
		switch password, _ := parsed.User.Password(); {
		case password == "":
			tokens = append(tokens, user)
		case user == "":
			tokens = append(tokens, password)
		default:
			users = append(users, user)
		}
	}
	return identity.LoginCheck(f.Destination, users, tokens)
}

// cutQueryTokens takes the values of the parameters that hold secrets out of a URL.
func cutQueryTokens(address string) (rest string, tokens []string) {
	base, query, hasQuery := strings.Cut(address, "?")
	if !hasQuery {
		return address, nil
	}
	parameters := strings.Split(query, "&")
	for i, parameter := range parameters {
		name, value, _ := strings.Cut(parameter, "=")
		secret := secretParameter.MatchString(name) || maybeSecretParameter.MatchString(name) && identity.IsLongToken(value)
		if secret && value != "" && !strings.Contains(value, "{") {
			parameters[i], tokens = name+"=", append(tokens, value)
		}
	}
	return base + "?" + strings.Join(parameters, "&"), tokens
}
