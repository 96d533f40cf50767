package config_test

import (
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unicode/utf8"

	"github.com/relay/relay/internal/config"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/sink/kafka"
)

func secretFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func sourceURL(loaded config.File) string { return loaded.Routes()[0].Source.(sourceKeys).keys.URL }

func FuzzPasswordFromAFile(f *testing.F) {
	for _, seed := range []string{"plain", `p@ss/w:o#r%d' "x\`, " a b ", "%41+&=?,", "${URL}", "'", "a\nb", "é\u00a0\v", "x host=other", "x;Host=other"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, password string) {
		if !utf8.ValidString(password) || strings.ContainsAny(password, "\x00\ufeff") || strings.TrimSpace(password) == "" ||
			strings.TrimRight(password, "\r\n") != password || len(password) > 1000 {
			return
		}
		reference := "${file:" + secretFile(t, password+"\n") + "}"
		for _, form := range []string{
			"postgres://relay:FILE@db/app", "postgresql://relay@db/app?password=FILE&sslmode=disable", "${URL}?password=FILE&user=relay",
			"host=db password=FILE user=relay dbname=app", "user='relay' password = 'FILE' host=db dbname=app", "host=db user=relay dbname=app password=FILE",
			"password=FILE host=db user=relay dbname=app", "jdbc:postgresql://db/app?user=relay&password=FILE",
			"Host=db;Username=relay;Password=FILE;Database=app", "Host=db;Username=relay;Database=app;Password='FILE'",
		} {
			loaded, err := parse(edited("postgres://db/app", strings.Replace(form, "FILE", reference, 1)))
			if err != nil {
				t.Fatalf("%s: %v", form, err)
			}
			got, err := pgdb.ParseURL(sourceURL(loaded))
			if err != nil || got.Password != password || got.Host != "db" || got.User != "relay" || got.Database != "app" {
				t.Errorf("%s became %q: %v", form, sourceURL(loaded), err)
			}
		}
	})
}

func TestAFileMayHoldAnyPartOfAURL(t *testing.T) {
	const whole = "postgres://relay:p%40ss@db:5433/app?sslmode=disable"
	for _, part := range []string{whole, "postgres://relay:p%40ss@db:5433/app", "db:5433", "db:5433/app", "app", "sslmode=disable", "relay", "relay:p%40ss"} {
		content := part
		if part == "relay:p%40ss" {
			content, _ = url.PathUnescape(part)
		}
		loaded, err := parse(edited("postgres://db/app", strings.Replace(whole, part, "${file:"+secretFile(t, content)+"}", 1)))
		if err != nil || sourceURL(loaded) != whole {
			t.Errorf("with %q in a file: %v", content, err)
		}
	}
}

func TestAFilesValueIsItsTextAlone(t *testing.T) {
	const value = secret + ` ${URL} $${ 'a' \`
	for _, content := range []string{value, value + "\n", value + "\r\n", "\ufeff" + value + "\r\n\r\n", utf16Text(value + "\r\n")} {
		t.Chdir(filepath.Dir(secretFile(t, content)))
		for _, path := range []string{"secret", "${UNSET:-.}/secret"} {
			loaded, err := parse(clean + "        sasl: {mechanism: plain, username: $${file:x}, password: a=${file:" + path + "}}\n")
			if err != nil {
				t.Fatal(err)
			}
			if got := loaded.Routes()[0].Sink.(sinkKeys[kafka.Config]).keys.SASL; got.Password != "a="+value || got.Username != "${file:x}" {
				t.Errorf("%q was read as %+v", content, got)
			}
		}
	}
}

func TestUnusableFilesAreNamedAndNeverQuoted(t *testing.T) {
	pipe := filepath.Join(t.TempDir(), "pipe")
	if err := syscall.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		pipe + ".absent": "no such file", pipe: "not a regular file", t.TempDir(): "not a regular file",
		secretFile(t, "\r\n"): "is empty", secretFile(t, "hunter2\xff"): "not text", secretFile(t, strings.Repeat("hunter2", 10_000)): "larger than 64 KiB",
	} {
		_, err := parse(edited("postgres://db/app", "${file:"+path+"}"))
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	reference := "${file:" + secretFile(t, `Hunter2_"x", {hunter2}`) + "}"
	for _, text := range []string{
		edited("postgres://db/app", reference), edited("36h", reference), edited("retention: 36h", "start: "+reference), edited("retention: 36h", "capture: "+reference),
		edited("kafka", reference), edited("a:1", reference), edited("{aggregate_type}", reference), edited("tls: true", "on_reject: "+reference),
		edited("tls: true", "format: "+reference), edited("tls: true", "sasl: {mechanism: "+reference+"}"), edited("retention: 36h", "preset: "+reference),
	} {
		if _, err := parse(text); err == nil || strings.Contains(strings.ToLower(err.Error()), "hunter2") {
			t.Errorf("%v\n%s", err, text)
		}
	}
}

func TestANewPasswordKeepsTheIdentityAndNeedsNoOtherFile(t *testing.T) {
	database, broker := secretFile(t, "one"), secretFile(t, "other")
	before, err := parse(edited("//db", "//relay:${file:"+database+"}@db", "tls: true", "sasl: {mechanism: plain, username: u, password: ${file:"+broker+"}}"))
	if err != nil {
		t.Fatal(err)
	}
	if err := os.Remove(broker); err != nil {
		t.Fatal(err)
	}
	after, err := before.Origin.WithSecrets(config.Secrets{database: "two"})
	if err != nil {
		t.Fatal(err)
	}
	old, now := before.Routes()[0], after.Routes()[0]
	if sourceURL(after) != "postgres://relay:two@db/app" || old.Fingerprint == now.Fingerprint || !old.Identity.SameEvents(now.Identity) {
		t.Errorf("%s: %+v became %+v", sourceURL(after), old.Identity, now.Identity)
	}
}
