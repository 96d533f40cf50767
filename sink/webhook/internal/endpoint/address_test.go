package endpoint

import (
	"net/url"
	"strings"
	"testing"

	"github.com/relay/relay"
)

// FuzzAddress checks that no value changes a URL's host, its number of segments or its parameters' names.
func FuzzAddress(f *testing.F) {
	f.Add("https://u:p@localhost:1/a/{event_type}/b?c={event_type}", "x/../y?z#")
	f.Add("http://localhost?{event_type}", "@other")
	f.Add("http://localhost/.{event_type}", ".")
	f.Add("http://localhost/%2F{event_type}%2e", "é")
	f.Fuzz(func(t *testing.T, text, value string) {
		address, err := ParseAddress(text)
		if err != nil {
			return
		}
		whole, _, err := address.resolve(&relay.Event{Type: value, AggregateType: value})
		if err != nil {
			return
		}
		got, err := url.Parse(whole)
		if err != nil {
			t.Fatal(err)
		}
		sent, sample := got.RequestURI(), address.target.Sample("x")
		for _, mark := range []string{"/", "?", "&", "=", "#"} {
			if strings.Count(sent, mark) != strings.Count(sample, mark) {
				t.Errorf("%s has another shape than %s", sent, sample)
			}
		}
		if got.Host != address.origin.Host || got.User != nil {
			t.Errorf("%s is not at %s", whole, address)
		}
	})
}

func TestPasswordWithNoClearEndIsRefused(t *testing.T) {
	for _, text := range []string{"https://app:p@ssw0rd/x@example.com/hook", "https://app:p@ssw0rd?x@example.com/hook", "https://app:1234?x@example.com/hook"} {
		if address, err := ParseAddress(text); err == nil {
			t.Errorf("%s is shown as %s", text, address)
		}
	}
}
