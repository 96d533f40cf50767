package identity

import (
	"slices"
	"strings"
)

// shortestToken is the length below which a token may be a word that someone could guess.
const shortestToken = 16

// IsLongToken reports whether a token is long enough to be checked. A scheme such as "Bearer" does not count.
func IsLongToken(token string) bool {
	return len(token)-(strings.LastIndexByte(token, ' ')+1) >= shortestToken
}

// LoginCheck tells two logins to one destination apart. It has only 16 bits, so one in 65,536 wrong guesses
// has the same check as the right token. A short token has few likely values, so it is left out, as a password is.
func LoginCheck(destination string, users, tokens []string) string {
	long := slices.DeleteFunc(slices.Clone(tokens), func(token string) bool { return !IsLongToken(token) })
	login := slices.Compact(slices.Sorted(slices.Values(slices.Concat(users, long))))
	if len(login) == 0 {
		return ""
	}
	return Hash(append(login, destination)...)[:4]
}
