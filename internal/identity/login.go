package identity

import (
	"slices"
	"strings"
)

const (
	// shortestToken is the length below which a token may be a word that someone could guess.
	shortestToken = 16
	// unknownLogin stands for a login of which nothing is stored.
	unknownLogin = "?"
)

// IsLongToken reports whether a token is long enough to be checked. A scheme such as "Bearer" does not count.
func IsLongToken(token string) bool {
	return len(token)-(strings.LastIndexByte(token, ' ')+1) >= shortestToken
}

// LoginCheck tells two logins to one destination apart. It has only 16 bits, so one in 65,536 wrong guesses
// has the same check as the right token. A short token has few likely values, so it gets no check at all.
func LoginCheck(destination string, users, tokens []string) string {
	switch {
	case len(users)+len(tokens) == 0:
		return ""
	case slices.ContainsFunc(tokens, func(token string) bool { return !IsLongToken(token) }):
		return unknownLogin
	}
	login := slices.Compact(slices.Sorted(slices.Values(slices.Concat(users, tokens))))
	return Hash(append(login, destination)...)[:4]
}
