package config

import (
	"math"
	"strconv"
	"strings"
	"testing"

	"github.com/relay/relay/internal/spec"
)

func FuzzValues(f *testing.F) {
	for _, seed := range []string{"1", "0x10", "1e3", "NaN", "1_000", "1.5 KiB", "9999999999gb", "1d12h", "1d-1h", "36500d876000h", "-1s", "Yes"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = parseBool(text)
		if count, err := parseCount(text, 1, math.MaxInt32); err == nil && (count < 1 || count > math.MaxInt32) {
			t.Errorf("%q is the number %d", text, count)
		}
		if size, err := parseSize(text); err == nil {
			if again, err := parseSize(strconv.FormatInt(size, 10)); size < 1 || again != size {
				t.Errorf("%q is the size %d, and then %d: %v", text, size, again, err)
			}
		}
		if duration, err := spec.ParseDuration(text); err == nil && duration <= 0 {
			t.Errorf("%q is the duration %s", text, duration)
		}
	})
}

func FuzzVariables(f *testing.F) {
	for _, seed := range []string{"${A}", "$${A}", "${A:-{b}}", "${", "${A:-${A}}", "$$${A}}"} {
		f.Add(seed, "${A}")
	}
	f.Fuzz(func(t *testing.T, text, value string) {
		v := variables{lookup: func(string) (string, bool) { return value, true }}
		if masked := string(v.mask([]byte(text))); v.unmask(masked) != text && !strings.Contains(text, maskOpen) {
			t.Errorf("%q came back as %q", text, v.unmask(masked))
		} else {
			_, _ = v.expand("url", masked)
		}
		if got, err := v.expand("url", string(v.mask([]byte("<${A}>")))); got != "<"+value+">" {
			t.Errorf("the content %q was read as %q: %v", value, got, err)
		}
	})
}
