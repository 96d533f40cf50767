package pgdb

import "testing"

type fixedURL string

func (u fixedURL) Value() string { return string(u) }

func TestOnlyTheLoginOfTheSameDatabaseIsFollowed(t *testing.T) {
	for current, want := range map[fixedURL]string{
		"postgres://next:new@a,b/app":      "next:new",
		"postgres://next:new@b,a/app":      "next:new",
		"postgres://next:new@a,c/app":      "relay:old",
		"postgres://next:new@a,b:5433/app": "relay:old",
		"postgres://next:new@a,b/other":    "relay:old",
		"half written":                     "relay:old",
	} {
		config := mustParseLogin(t, "postgres://relay:old@a,b/app", Login{CurrentURL: current})
		attempt := config.ConnConfig.Copy()
		if err := config.logIn(t.Context(), attempt); err != nil || attempt.User+":"+attempt.Password != want {
			t.Errorf("%s gave %s:%s: %v", current, attempt.User, attempt.Password, err)
		}
	}
}
