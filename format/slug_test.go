package format

import (
	"strings"
	"testing"

	"github.com/relay/relay"
)

func TestSlug(t *testing.T) {
	for value, want := range map[string]string{
		"Order": "Order", "acme.billing_v2-x": "acme.billing_v2-x",
		"Billing::Invoice": "Billing-Invoice", `App\Models\User`: "App-Models-User", " Outer+Inner`1 ": "Outer-Inner-1", "Café crème": "Cafe-creme",
		"": "00000000", "::": "a27c1534",
	} {
		if got := slug(value); got != want {
			t.Errorf("%q gave %q, want %q", value, got, want)
		}
	}
	long := strings.Repeat("x", 300)
	for _, pair := range [][2]string{{"注文", "請求"}, {"v1 Заказ", "v1 Счёт"}, {long + "a", long + "b"}, {"a\xfe", "a\xff"}} {
		if slug(pair[0]) == slug(pair[1]) {
			t.Errorf("%q share the name %q", pair, slug(pair[0]))
		}
	}
}

func TestTemplateWithSlug(t *testing.T) {
	event := &relay.Event{AggregateType: "Billing::Invoice", Type: "Paid", Headers: []relay.Header{{Name: "tenant", Value: "a b"}, {Name: "x|y", Value: "z"}}}
	for text, want := range map[string][2]string{
		"{aggregate_type|slug}.{event_type}":            {"Billing-Invoice.Paid", ""},
		"{aggregate_type | slug}.{header.tenant|slug}":  {"Billing-Invoice.a-b", ""},
		"{header.x|y}.{header.x|y|slug}":                {"z.z", ""},
		"{aggregate_type}.{event_type}.{header.tenant}": {"Billing::Invoice.Paid.a b", "; write {aggregate_type|slug} and {header.tenant|slug} in the template to make the value fit"},
	} {
		template, err := ParseTemplate(text)
		if err != nil {
			t.Fatal(err)
		}
		name, err := template.Append(nil, event)
		if got := [2]string{string(name), template.SlugAdvice(event)}; err != nil || got != want {
			t.Errorf("%s gave %q and %v, want %q", text, got, err, want)
		}
	}
	if _, err := ParseTemplate("{aggregate_type|lower}"); err == nil || !strings.Contains(err.Error(), "|slug") {
		t.Errorf("an unknown filter gave %v", err)
	}
}

func FuzzSlug(f *testing.F) {
	for _, seed := range []string{"", "a::b", "é", "注文", "\xff", strings.Repeat("ﷺ ", 100)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		name := slug(value)
		if name == "" || len(name) > longestSlug || strings.ContainsFunc(name, isNotNameChar) || slug(name) != name {
			t.Errorf("%q gave %q", value, name)
		}
	})
}
