package pgdb

import (
	"fmt"
	"strings"
	"testing"
)

func TestURLThatWouldShowPartOfItsPasswordIsRefused(t *testing.T) {
	for _, url := range []string{
		"postgres://app:p@ssw0rd@db/x",
		"postgres://app:p@ss,w0rd@db/x",
		"postgres://app:p@ss#w0rd@db/x",
		"postgres://app:p@ss/w0rd@db/x",
		"postgres://app:p@ss?w0rd=1@db/x",
		"postgresql://app:1234/w0rd@db/x",
		"postgres://app:/w0rd@db",
		"postgres://app:1234/ss?w0rd=1@db/x",
		"postgres://db?password=p@ssw0rd",
		"postgres://db:5432?user=app&password=p@ssw0rd",
		"postgres://app:p@ssw0rd%40db/x",
		"host=db,ssw0rd@db",
		"postgres://db:5432?user=me@corp&password=w0rd",
	} {
		config, err := ParseURL(url)
		if err == nil {
			t.Errorf("%s has the host %q, the port %d and the database %q", url, config.Host, config.Port, config.Database)
		} else if !strings.Contains(err.Error(), "percent-encode") || strings.Contains(err.Error(), "w0rd") {
			t.Errorf("%s: %v", url, err)
		}
	}
}

func TestURLWithHarmlessPunctuationIsRead(t *testing.T) {
	for url, want := range map[string]string{
		"postgres://app:p%40ss%2F@db/x":                  "app p@ss/ db x",
		"postgres://app:p?s#s@db/x":                      "app p?s#s db x",
		"postgres://me%40corp:p@db/x%40y":                "me@corp p db x@y",
		"postgres://db/x?user=me@corp&password=p@ss":     "me@corp p@ss db x",
		"postgres://app:p@/x?host=/run/pg@16":            "app p /run/pg@16 x",
		"postgres://app:p@%2Frun%2Fpg%4016/x":            "app p /run/pg@16 x",
		"host=/run/pg@16 user=a@b password=p@/ dbname=x": "a@b p@/ /run/pg@16 x",
	} {
		config, err := ParseURL(url)
		if err != nil {
			t.Errorf("%s: %v", url, err)
		} else if got := fmt.Sprintf("%s %s %s %s", config.User, config.Password, config.Host, config.Database); got != want {
			t.Errorf("%s gives %s", url, got)
		}
	}
}
