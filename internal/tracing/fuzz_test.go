package tracing

import (
	"strings"
	"testing"
)

func FuzzReply(f *testing.F) {
	f.Add([]byte{0x0a, 0x02, 0x08, 0x03})
	f.Add([]byte{1, 0, 0, 0, 2, 0x1f, 0x8b})
	f.Fuzz(func(t *testing.T, body []byte) {
		if rejectedSpans(body) < 0 || rejectedSpans(grpcMessage(body)) < 0 {
			t.Error("a negative count")
		}
	})
}

func FuzzHeaders(f *testing.F) {
	f.Add("a=1, Authorization=Basic%20eA==,")
	f.Fuzz(func(t *testing.T, list string) {
		headers, _ := parseHeaders(variable{value: list})
		for name, values := range headers {
			if strings.ContainsAny(name, ": \r\n") || strings.ContainsAny(strings.Join(values, ""), "\x00\r\n") {
				t.Errorf("%q: %q", name, values)
			}
		}
	})
}
