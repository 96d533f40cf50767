package pgdb

import (
	"crypto/tls"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
)

// These tests only parse. The environment names another server, to which a misread string would lead.
func nameAnotherServer(t testing.TB) {
	for _, p := range libpq {
		if p.variable != "" && os.Getenv(p.variable) != "" {
			t.Setenv(p.variable, "")
		}
	}
	t.Setenv("HOME", t.TempDir())
	t.Setenv("PGHOST", "other.invalid")
	t.Setenv("PGHOSTADDR", "192.0.2.9")
}

func mustParse(t *testing.T, url string) *Config {
	t.Helper()
	config, err := ParseURL(url)
	if err != nil {
		t.Fatalf("%s: %v", url, err)
	}
	return config
}

func sslMode(config *Config) string {
	switch {
	case config.TLSConfig == nil:
		return "disable"
	case !config.TLSConfig.InsecureSkipVerify:
		return "verify-full"
	case len(config.Fallbacks) == 0:
		return "require"
	}
	return "prefer"
}

const plainURL = "postgres://app:s3cret@db.invalid:6432/shop"

// frameworkForms all name plainURL's server. Each has its sslmode, and its search_path if any.
var frameworkForms = map[string]string{
	plainURL:                                 "prefer",
	"  " + plainURL + "\n":                   "prefer",
	`"` + plainURL + `"`:                     "prefer",
	"DATABASE_URL=" + plainURL:               "prefer",
	"export DATABASE_URL='" + plainURL + "'": "prefer",
	"psql '" + plainURL + "?sslmode=require&channel_binding=require'":                                                             "require",
	"POSTGRESQL://app:s3cret@db.invalid:6432/shop":                                                                                "prefer",
	"ecto://app:s3cret@db.invalid:6432/shop?pool_size=10":                                                                         "prefer",
	"postgis://app:s3cret@db.invalid:6432/shop":                                                                                   "prefer",
	"postgresql+psycopg2://app:s3cret@db.invalid:6432/shop":                                                                       "prefer",
	"postgresql+asyncpg://app:s3cret@db.invalid:6432/shop?ssl=require":                                                            "require",
	"r2dbc:pool:postgresql://app:s3cret@db.invalid:6432/shop?sslMode=VERIFY_FULL&maxSize=5":                                       "verify-full",
	"jdbc:postgresql://db.invalid:6432/shop?user=app&password=s3cret&currentSchema=a,b&prepareThreshold=0":                        "prefer a,b",
	"jdbc:postgresql://db.invalid:6432/shop?user=app&password=s3cret&ssl=true":                                                    "verify-full",
	"jdbc:postgresql://db.invalid:6432/shop?user=app&password=s3cret&ssl=true&sslfactory=org.postgresql.ssl.NonValidatingFactory": "require",
	plainURL + "?ssl=true":                                                      "require",
	plainURL + "?ssl=false":                                                     "disable",
	plainURL + "?requiressl=1":                                                  "require",
	plainURL + "?sslmode=verify-full&ssl=true":                                  "verify-full",
	plainURL + "?schema=Shop&pgbouncer=true&connection_limit=1":                 `prefer "Shop"`,
	plainURL + "?sslaccept=strict&sslmode=require":                              "verify-full",
	plainURL + "?pool=5&encoding=unicode":                                       "prefer",
	plainURL + "?sslmode=require&supa=base-pooler.x":                            "require",
	plainURL + "?options=-c%20search_path%3Da":                                  "prefer a",
	"Host=db.invalid;Port=6432;Database=shop;Username=app;Password=s3cret":      "prefer",
	"host=db.invalid; port=6432; database=shop; username=app; password=s3cret;": "prefer",
	"password=s3cret;host=db.invalid;port=6432;database=shop;username=app":      "prefer",
	`User ID=app;Password="s3cret";Server=db.invalid:6432;Database=shop;SSL Mode=VerifyFull;Maximum Pool Size=5`: "verify-full",
	"pgsql:host=db.invalid;port=6432;dbname=shop;user=app;password=s3cret":                                       "prefer",
	"host = db.invalid port=6432 dbname='shop' user=app password=s3cret":                                         "prefer",
}

func TestFrameworksFormsLeadToTheServerThatTheyName(t *testing.T) {
	nameAnotherServer(t)
	for url, want := range frameworkForms {
		config := mustParse(t, url)
		got := fmt.Sprintf("postgres://%s:%s@%s:%d/%s %s %s", config.User, config.Password, config.Host, config.Port, config.Database, sslMode(config), config.searchPath.list)
		if strings.TrimSpace(got) != plainURL+" "+want || len(config.RuntimeParams) != 3 {
			t.Errorf("%s gives %s and %v", url, got, config.RuntimeParams)
		}
	}
}

// refusedForms have what the error must say.
var refusedForms = map[string]string{
	"mysql://app:s3cret@db.invalid/shop?a=b":       urlForm,
	"postgres:/app:s3cret@db.invalid/shop?a=b":     urlForm,
	"postgres:///db.invalid:5432/shop":             urlForm,
	"app:s3cret@db.invalid/shop?sslmode=require":   urlForm,
	"psql -h db.invalid -U app":                    urlForm,
	"jdbc:postgresql:shop?password=s3cret":         urlForm,
	"jdbc:postgresql:///shop?password=s3cret":      urlForm,
	"Database=shop;Password=s3cret":                urlForm,
	"dbname=" + plainURL:                           urlForm,
	"postgres://app:s3cret/shop":                   urlForm,
	"postgres://db.invalid,/shop":                  urlForm,
	"''":                                           urlForm,
	plainURL + "&sslmode=require":                  urlForm,
	"password= host=db.invalid":                    "no value before host",
	"host='' password=s3cret":                      "host is empty",
	"hots=db.invalid password=s3cret":              `"hots" is unknown; the nearest is host`,
	plainURL + "?sslmod=require&conect_timeout=3":  `the nearest is sslmode. Also, the parameter "conect_timeout"`,
	plainURL + "?socketFactory=x":                  `"socketFactory" is unknown`,
	"host=db.invalid password=a s3cret=b":          "after the password",
	"Host=db.invalid;Password=a;s3cret=b":          "after the password",
	plainURL + "?sslmode=on":                       "sslmode must be one of",
	plainURL + "?keepalives_idle=1m":               "keepalives_idle",
	plainURL + "?hostaddr=db":                      "hostaddr",
	plainURL + "?gssencmode=require":               "gssencmode",
	plainURL + "?require_auth=gss":                 "require_auth",
	plainURL + "?require_auth=scram":               "url: cannot be used: invalid require_auth",
	plainURL + "?oauth_client_secret=s3cret":       "oauth_client_secret",
	plainURL + "?scram_client_key=s3cret":          "scram_client_key",
	plainURL + "?sslcrl=/missing":                  "sslcrl",
	plainURL + "?sslcrldir=/missing":               "sslcrldir",
	plainURL + "?sslrootcert=/missing":             "/missing",
	plainURL + "?service=missing":                  "service",
	plainURL + "?ssl_max_protocol_version=TLSv1.1": "ssl_max_protocol_version",
}

func TestStringThatCannotBeObeyedIsRefused(t *testing.T) {
	nameAnotherServer(t)
	for url, want := range refusedForms {
		if config, err := ParseURL(url); err == nil {
			t.Errorf("%s leads to %s", url, config.Host)
		} else if !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%s: %v", url, err)
		}
	}
	t.Setenv("PGGSSENCMODE", "require")
	if _, err := ParseURL(plainURL); err == nil {
		t.Error("PGGSSENCMODE=require was ignored")
	}
}

func TestOnlySettingsThatRelayLeavesAloneGoToTheServer(t *testing.T) {
	nameAnotherServer(t)
	t.Setenv("PGTZ", "Nowhere")
	t.Setenv("PGOPTIONS", `-c DateStyle=German --statement-timeout=1 -cwork_mem=1MB -c app.name=a\ b endpoint=e -c default_transaction_read_only=on`)
	config := mustParse(t, plainURL+"?bytea_output=escape&client_encoding=LATIN1&replication=true&role=r&fallback_application_name=f")
	want := map[string]string{
		"options": `-cwork_mem=1MB -c app.name=a\ b endpoint=e`, "role": "r",
		"application_name": "f", "client_encoding": "UTF8", "standard_conforming_strings": "on",
	}
	if !maps.Equal(config.RuntimeParams, want) {
		t.Error(config.RuntimeParams)
	}
}

func TestOnlyTheStringItselfCanGiveItsHostAnAddress(t *testing.T) {
	nameAnotherServer(t)
	services := filepath.Join(t.TempDir(), "services")
	if err := os.WriteFile(services, []byte("[shop]\nhost=db.invalid\nhostaddr=192.0.2.1\nport=7\nkeepalives=1\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PGSERVICEFILE", services)
	for url, want := range map[string]string{
		"host=192.0.2.2":                     "192.0.2.2",
		"hostaddr=192.0.2.2":                 "192.0.2.2:5432",
		"host=db.invalid hostaddr=192.0.2.2": "192.0.2.2:5432",
		"service=shop":                       "192.0.2.1:7",
		"service=shop host=192.0.2.2":        "192.0.2.2",
		"postgres:///shop":                   "192.0.2.9:5432",
	} {
		config := mustParse(t, url)
		if got, err := config.LookupFunc(t.Context(), config.Host); err != nil || !slices.Equal(got, []string{want}) {
			t.Errorf("%s leads to %v, %v", url, got, err)
		}
	}
}

func TestHostsAreBalancedWithTheirPorts(t *testing.T) {
	nameAnotherServer(t)
	first := map[string]bool{}
	for range 100 {
		config := mustParse(t, "postgres://a.invalid:1,b.invalid:2/shop?load_balance_hosts=random&ssl_min_protocol_version=TLSv1.3")
		if first[fmt.Sprint(config.Host, config.Port)] = true; config.TLSConfig.MinVersion != tls.VersionTLS13 {
			t.Fatal(config.TLSConfig.MinVersion)
		}
	}
	if !maps.Equal(first, map[string]bool{"a.invalid1": true, "b.invalid2": true}) {
		t.Error(first)
	}
}

// FuzzParseURL requires that a string which libpq's own rules read as naming a host leads to that host, or is refused.
func FuzzParseURL(f *testing.F) {
	nameAnotherServer(f)
	for _, forms := range []map[string]string{frameworkForms, refusedForms} {
		for url := range forms {
			f.Add(url)
		}
	}
	f.Fuzz(func(t *testing.T, url string) {
		pairs, err := splitString(url)
		if err != nil || slices.ContainsFunc(pairs, func(p pair) bool { return libpqName(p.key) != "dbname" && strings.Contains(p.value, "/") }) {
			return // A path could name any file of this machine.
		}
		config, err := ParseURL(url)
		if err != nil {
			return
		}
		config.searchPath.choose("", false)
		if config.Host == "other.invalid" && namesHost(pairs) && !strings.Contains(url, "other") && !strings.Contains(strings.ToLower(url), "addr") {
			t.Fatalf("%q leads to PGHOST", url)
		}
		other, err := pgx.ParseConfig(url)
		if err != nil || !hostName.MatchString(other.Host) || other.Host == "other.invalid" || len(other.RuntimeParams) > 0 || strings.Contains(url, ";") {
			return
		}
		if config.Host != other.Host || config.Port != other.Port || config.Password != other.Password || config.Database != other.Database {
			t.Fatalf("%q leads to %s:%d/%s, and for pgx to %s:%d/%s", url, config.Host, config.Port, config.Database, other.Host, other.Port, other.Database)
		}
	})
}
