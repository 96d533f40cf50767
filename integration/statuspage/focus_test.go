package statuspage_test

import (
	"fmt"
	"testing"

	"github.com/relay/relay/integration/testbed/browser"
)

func TestFocusStaysOnItsElement(t *testing.T) {
	s := newStage(1, 8)
	s.change(7, park)
	tab := open(t, s.mux)
	tab.Await("#overview", "1 of 8")
	press(tab, "#troubled")
	// The page has taken in the whole change once the overview shows the text.
	expectKept := func(selector, text string, change func()) {
		t.Helper()
		browser.Eval[bool](tab, fmt.Sprintf("document.querySelector(%q).focus(), true", selector))
		change()
		tab.Await("#overview", text)
		if !browser.Eval[bool](tab, fmt.Sprintf("document.activeElement.matches(%q)", selector)) {
			t.Errorf("the focus went from %s to %.100s", selector, browser.Eval[string](tab, "document.activeElement.outerHTML"))
		}
	}
	// A problem appears above this one in the pane, and another route becomes the worst.
	expectKept(`#route [aria-label="Copy relay parked retry p0/s7"]`, "2 of 8", func() {
		s.change(7, failCalls)
		s.change(6, openBreaker)
	})
	expectKept(`.sink[href="#p0/s7"]`, "3 of 8", func() { s.change(5, park) })
	// Worse problems push this one out of the first four.
	expectKept(`.attention [aria-label="Copy relay parked list p0/s5"]`, "7 of 8", func() {
		for i := range 4 {
			s.change(i, openBreaker)
		}
	})
}
