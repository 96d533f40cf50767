package statuspage_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed/browser"
)

// press clicks without coordinates, so that an update of the layout cannot make it miss.
func press(tab *browser.Tab, selector string) {
	browser.Eval[bool](tab, fmt.Sprintf("document.querySelector(%q).click(), true", selector))
}

func filter(tab *browser.Tab, text string) {
	browser.Eval[bool](tab, fmt.Sprintf("document.querySelector('#filter').select(), document.execCommand('insertText', false, %q)", text))
}

func follow(tab *browser.Tab, fragment string) {
	browser.Eval[string](tab, fmt.Sprintf("location.hash = %q", fragment))
}

func expectRoutes(t *testing.T, tab *browser.Tab, listed, inPane string) {
	t.Helper()
	got := strings.Join(strings.Fields(tab.Text(".sink .heading b")), " ")
	if shown := tab.Text("#route h2"); got != listed || shown != inPane {
		t.Errorf("the list has %q and the pane %q, want %q and %q", got, shown, listed, inPane)
	}
}

func TestFilter(t *testing.T) {
	s := newStage(1, 4)
	s.change(1, openBreaker)
	s.change(1, park)
	s.change(2, park)
	tab := open(t, s.mux)
	tab.Await("#route h2", "p0/s1")
	for _, test := range []struct{ text, listed, inPane string }{
		{"Breaker open", "s1", "p0/s1"},
		{"parked", "s1 s2", "p0/s1"},
		{"running", "s0 s3", "p0/s0"},
		{"nothing", "", ""},
	} {
		filter(tab, test.text)
		expectRoutes(t, tab, test.listed, test.inPane)
	}

	// A link overrides the filter until the filter changes.
	press(tab, ".attention a")
	tab.Await("#route h2", "p0/s1")
	expectRoutes(t, tab, "s1", "p0/s1")
	filter(tab, "s2")
	press(tab, "#troubled")
	expectRoutes(t, tab, "s2", "p0/s2")

	tab.Reload()
	tab.Await("#route h2", "p0/")
	expectRoutes(t, tab, "s2", "p0/s2")
	if !browser.Eval[bool](tab, "document.querySelector('#filter').value === 's2' && document.querySelector('#troubled').checked") {
		t.Error("the reload has cleared the filter")
	}
}

func TestALinkToAnUnknownRouteSaysSo(t *testing.T) {
	s := newStage(1, 2)
	s.change(1, openBreaker)
	tab := open(t, s.mux)
	tab.Await("#route h2", "p0/s1")
	for _, name := range []string{"p0/gone", "<u>p0</u>", "100%"} {
		follow(tab, name)
		tab.Await("#route", "no route named “"+name+"”")
		expectCount(t, tab, "#route :is(.command, u), .sink[aria-current]", 0)
	}
	picture(tab, "unknown")
	tab.Phone()
	tab.Reload()
	tab.Await("#route", "no route named", "All pipelines")
	follow(tab, "p0%2Fs0")
	tab.Await("#route h2", "p0/s0")
}

func TestTheOverviewExpands(t *testing.T) {
	s := newStage(1, 7)
	for i := range 7 {
		s.change(i, failCalls)
	}
	tab := open(t, s.mux)
	tab.Await(".more", "and 3 more")
	press(tab, ".more > *")
	expectCount(t, tab, ".attention .command", 7)
	press(tab, ".more > *")
	expectCount(t, tab, ".attention .command", 4)
}
