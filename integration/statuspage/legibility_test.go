package statuspage_test

import (
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/relay/relay/internal/routestats"
)

func TestNamesAndReasonsAreShownInFull(t *testing.T) {
	s, reason := newStage(1, 2), strings.Repeat("The broker refused the connection. ", 20)
	s.seen.Pipelines[0].Name = "bookings-and-refunds"
	for i, name := range []string{"payments", "kafka-flight.events.with.a.long.name-0a1b2c3d"} {
		s.change(i, openBreaker)
		s.change(i, park)
		s.change(i, func(f *routestats.Stats) {
			f.Route, f.Reason, f.Parked.Oldest[0].Reason = "bookings-and-refunds/"+name, reason, reason
		})
	}
	tab := open(t, s.mux)
	expectWhole := func(view string) {
		t.Helper()
		picture(tab, view)
		if cut := tab.CutTexts(".node .heading, .reason, h2"); len(cut) > 0 {
			t.Errorf("%s cuts %.50q", view, cut)
		}
	}
	tab.Resize(1280, 800)
	tab.Await("#map", "payments")
	expectWhole("laptop")
	tab.Phone()
	expectWhole("phone")
	press(tab, ".sink")
	tab.Await("#route", "refused the connection")
	expectWhole("phone-route")
}

func TestAllTextHasEnoughContrast(t *testing.T) {
	s := newStage(1, 6)
	s.seen.Shorthand = true
	s.deliver(5, 100)
	for i := range 3 {
		s.change(i, park)
	}
	s.change(0, openBreaker)
	s.change(1, failCalls)
	s.change(3, func(f *routestats.Stats) { f.State, f.Leader = routestats.Standby, "other:2:def" })
	var down atomic.Bool
	tab := open(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if down.Load() {
			w.WriteHeader(http.StatusBadGateway)
		} else {
			s.mux.ServeHTTP(w, r)
		}
	}))
	expectContrast := func(view string) {
		t.Helper()
		for _, scheme := range []string{"light", "dark"} {
			tab.Scheme(scheme)
			picture(tab, view+"-"+scheme)
			if faint := tab.FaintTexts(); len(faint) > 0 {
				t.Errorf("%s, %s: %d texts are too faint: %q", view, scheme, len(faint), faint[:min(len(faint), 12)])
			}
		}
	}
	for _, sink := range []string{"s4", "s3", "s0"} {
		follow(tab, "p0/"+sink)
		tab.Await("#route h2", sink)
		expectContrast(sink)
	}
	down.Store(true)
	tab.Await("#connection", "Cannot reach relay")
	expectContrast("offline")
}

func TestThePageSaysThatItIsLoading(t *testing.T) {
	s, held := newStage(1, 1), make(chan struct{})
	answer := sync.OnceFunc(func() { close(held) })
	defer answer()
	tab := open(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/api/status" {
			<-held
		}
		s.mux.ServeHTTP(w, r)
	}))
	tab.Await("[role=status]", "Loading")
	answer()
	tab.Await("#overview", "Every route is healthy")
	if text := tab.Text("[role=status]"); text != "" {
		t.Errorf("the page still says %q", text)
	}
}

func TestPlaceholdersAreExplainedBesideTheCommands(t *testing.T) {
	shorthand, piped, file := newStage(1, 2), newStage(1, 1), newStage(1, 1)
	shorthand.seen.Shorthand, piped.seen.ConfigPath = true, ""
	shorthand.change(0, openBreaker)
	piped.change(0, func(f *routestats.Stats) { f.State = routestats.Standby })
	file.change(0, openBreaker)
	var behind atomic.Pointer[stage]
	behind.Store(file)
	tab := open(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s := behind.Load(); s != nil {
			s.mux.ServeHTTP(w, r)
		} else {
			w.WriteHeader(http.StatusBadGateway)
		}
	}))
	tab.Await("#route", "relay doctor")
	expectCount(t, tab, ".placeholders", 0)
	for s, notes := range map[*stage][]string{
		shorthand: {"Replace SOURCE_URL with this instance's --source URL", "Replace SINK_URL with this instance's --sink URLs"},
		piped:     {"Replace CONFIG_FILE with the path"},
	} {
		behind.Store(s)
		tab.Reload()
		tab.Await("#overview", notes...)
		tab.Await("#route", notes...)
		behind.Store(nil)
		tab.Await("#connection", notes...)
	}
}
