package statuspage_test

import (
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/relay/relay/integration/testbed/browser"
	"github.com/relay/relay/internal/resilience"
	"github.com/relay/relay/internal/routestats"
	"github.com/relay/relay/internal/statuspage"
	"github.com/relay/relay/internal/testkit"
)

var screenshots = flag.String("screenshots", "", "leave pictures of the page in this `folder`")

func picture(tab *browser.Tab, name string) {
	if *screenshots != "" {
		tab.Screenshot(filepath.Join(*screenshots, name+".png"))
	}
}

// open serves under a path, as a reverse proxy might.
func open(t *testing.T, handler http.Handler) *browser.Tab {
	t.Parallel()
	server := httptest.NewServer(http.StripPrefix("/relay", handler))
	t.Cleanup(server.Close)
	return browser.Open(t, server.URL+"/relay/")
}

func expectCount(t *testing.T, tab *browser.Tab, selector string, want int) {
	t.Helper()
	if got := tab.Count(selector); got != want {
		t.Errorf("%d of %s, want %d", got, selector, want)
	}
}

func plotted(tab *browser.Tab) int {
	return browser.Eval[int](tab, "document.querySelector('.plot .line').getAttribute('d').split(',').length - 1")
}

func TestTwoHundredRoutes(t *testing.T) {
	s := newStage(50, 4)
	s.deliver(statuspage.SamplesKept+1, 100)
	for i := 100; i < 200; i += 10 {
		s.change(i, func(f *routestats.Stats) { f.Reason = "throttled" })
	}
	s.change(199, func(f *routestats.Stats) { f.Breaker, f.Reason = resilience.Open, "no broker" })
	tab := open(t, s.mux)
	tab.Await("#overview", "11 of 200 routes need attention", "10,000/s", "p49/s3", "and 7 more")
	tab.Await("#route", "p49/s3", "no broker", "relay pause p49/s3", "10 min ago")
	expectCount(t, tab, ".pipeline", 50)
	expectCount(t, tab, ".sink", 200)
	if got := plotted(tab); got != statuspage.SamplesKept {
		t.Errorf("%d samples on the first load", got)
	}

	tab.Click(`.sink[href="#p40/s1"]`)
	tab.Await("#route h2", "p40/s1")
	if !browser.Eval[bool](tab, "scrollY > 1000 && document.querySelector('#route h2').getBoundingClientRect().top >= 0") {
		t.Error("the route is out of view beside the pipeline that was picked")
	}
	tab.Click("#troubled")
	expectCount(t, tab, ".sink", 11)
	picture(tab, "many")
	tab.Type("#filter", "P49/")
	expectCount(t, tab, ".sink", 1)

	// An update leaves alone what the reader is doing.
	browser.Eval[bool](tab, "document.querySelector('.sink').focus(), getSelection().selectAllChildren(document.querySelector('.attention code')), true")
	s.deliver(1, 300)
	tab.Await("#overview", "30,000/s")
	if !browser.Eval[bool](tab, "document.activeElement.matches('.sink') && String(getSelection()) === 'relay doctor'") {
		t.Error("the focus or the selection was lost")
	}
	if got := plotted(tab); got != statuspage.SamplesKept {
		t.Errorf("%d samples after one more", got)
	}
}

func TestPhoneAndDark(t *testing.T) {
	s, long := newStage(1, 2), strings.Repeat("W", 200)
	s.deliver(10, 100)
	s.change(1, func(f *routestats.Stats) {
		f.Reason, f.Hot = long, &routestats.HotAggregates{Calls: []routestats.HotAggregate{}, Retries: []routestats.HotAggregate{{AggregateType: "hot", AggregateID: long, Share: 0.42}}}
		f.Parked = routestats.ParkedReport{Events: 9, Aggregates: 3, Oldest: []routestats.ParkedAggregate{{AggregateID: long, ID: long, Reason: long, Events: 1, ParkedAt: s.now}}}
	})
	tab := open(t, s.mux)
	tab.Phone()
	expectFit := func() {
		t.Helper()
		if width := browser.Eval[int](tab, "document.documentElement.scrollWidth"); width != 360 {
			t.Errorf("the page is %d pixels wide", width)
		}
	}
	tab.Await("#map", "s1")
	expectFit()
	tab.Click(".attention a")
	tab.Await("#route", "relay parked skip p0/s1 "+long, "and 2 more aggregates", "3 of 16", "1 MiB of 32 MiB")
	tab.Click("[data-hot=retries]")
	tab.Await(".hot", "42%")
	expectFit()
	tab.Click(".back")
	tab.Await("#map", "s1")

	for scheme, textIsLighter := range map[string]bool{"light": false, "dark": true} {
		tab.Scheme(scheme)
		red := func(property string) int {
			return browser.Eval[int](tab, fmt.Sprintf(`Number(getComputedStyle(document.body).%s.match(/\d+/)[0])`, property))
		}
		if contrast := red("color") - red("backgroundColor"); contrast > 0 != textIsLighter || max(contrast, -contrast) < 200 {
			t.Errorf("%s: the text differs from the page by %d", scheme, contrast)
		}
	}
}

func TestAnotherProcessAnswersAfterAnOutage(t *testing.T) {
	first, second := newStage(1, 1), newStage(1, 2)
	first.deliver(40, 100)
	second.deliver(6, 20)
	var behind atomic.Pointer[stage]
	behind.Store(first)
	tab := open(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s := behind.Load(); s != nil {
			s.mux.ServeHTTP(w, r)
		} else {
			w.WriteHeader(http.StatusBadGateway)
		}
	}))
	tab.Await("#overview", "Every route is healthy", "50/s")
	behind.Store(nil)
	tab.Await("#connection", "Cannot reach relay", "HTTP 502", "What is below is from", "relay status")
	picture(tab, "offline")
	behind.Store(second)
	tab.Await("#overview", "2 routes", "20/s")
	if notice, samples := tab.Text("#connection"), plotted(tab); notice != "" || samples != 5 {
		t.Errorf("%d samples, and the notice %q", samples, notice)
	}

	for i := range 2 {
		second.change(i, func(f *routestats.Stats) { f.State, f.Leader = routestats.Standby, "other:2:def" })
	}
	tab.Await("main", "This instance is a standby", "other:2:def leads this route")
	picture(tab, "standby")
	tab.Click(".attention button")
	testkit.Eventually(t, "the command is selected", func() bool { return browser.Eval[string](tab, "String(getSelection())") == "relay status" })
}
