package main

import (
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/browser"
	"github.com/relay/relay/internal/testkit"
)

var screenshots = flag.String("screenshots", "", "run the show at its own pace, and leave pictures of the page in this `folder`")

// With this variable, the test binary is the demo, at the head of a process group as a terminal would have it.
const asDemo = "RELAY_TEST_AS_DEMO"

func TestMain(m *testing.M) {
	if os.Getenv(asDemo) == "" {
		testbed.Main(m)
	} else if err := syscall.Setpgid(0, 0); err != nil {
		panic(err)
	} else {
		main()
	}
}

func TestKeepShowsFaultsAndCleansUp(t *testing.T) {
	dir, port, beat := t.TempDir(), testbed.FreePort(), "2s"
	if *screenshots != "" {
		beat = "5s"
	}
	relay := testkit.Must(testbed.BuildRelay(dir, "-ldflags=-X main.version=demo"))(t)
	t.Setenv(asDemo, "1")
	demo := testkit.Must(testbed.StartCommand(dir, testkit.Must(os.Executable())(t), "-keep", "-beat", beat, "-port", strconv.Itoa(port), relay))(t)
	t.Cleanup(func() { demo.Stop(syscall.SIGTERM) })
	var printed []string
	testkit.Check(t, demo.Await(func() error {
		if printed = regexp.MustCompile(`(?s)postgres@(\S+?)/.*The audit holds.*page is at (\S+).* run: \. (\S+)\n`).FindStringSubmatch(demo.Output()); printed == nil {
			return fmt.Errorf("no address in %q", demo.Output())
		}
		return nil
	}))
	database, url, env := printed[1], printed[2], printed[3]

	tab := browser.Open(t, url)
	broken := func() {
		t.Helper()
		tab.Await("#overview", "2 of 4 routes need attention", "The sink is failing", "relay parked list bookings/loyalty")
	}
	broken()
	testkit.Eventually(t, "the page's command lists the refused flight", func() bool {
		listed := testkit.Must(exec.Command("sh", "-c", `. "$0" && relay parked list bookings/loyalty`, env).Output())(t)
		return strings.Contains(string(listed), refusedFlight)
	})
	tab.Await("#overview", "Every route is healthy")
	if *screenshots != "" {
		testkit.Check(t, os.MkdirAll(*screenshots, 0o755))
		tab.Screenshot(filepath.Join(*screenshots, "healthy.png"))
		broken()
		takePictures(t, tab)
	}

	testkit.Check(t, syscall.Kill(-demo.PID(), syscall.SIGINT))
	if status := demo.Wait(); status != 0 {
		t.Errorf("exit status %d after Ctrl-C:\n%s", status, demo.Log())
	}
	for _, address := range []string{database, strings.Trim(strings.TrimPrefix(url, "http:"), "/")} {
		if conn, err := net.Dial("tcp", address); err == nil {
			conn.Close()
			t.Errorf("%s is still served", address)
		}
	}
	if _, err := os.Stat(filepath.Dir(env)); err == nil {
		t.Errorf("%s was left behind", filepath.Dir(env))
	}
}

func TestCtrlCBeforeTheAuditIsNoFailure(t *testing.T) {
	// This stands for a relay whose init is still under way.
	dir := t.TempDir()
	relay, started := filepath.Join(dir, "relay"), filepath.Join(dir, "relay.started")
	testkit.Check(t, os.WriteFile(relay, []byte("#!/bin/sh\n: >\"$0.started\"\nexec sleep 600\n"), 0o700))
	t.Setenv(asDemo, "1")
	demo := testkit.Must(testbed.StartCommand(dir, testkit.Must(os.Executable())(t), "-keep", relay))(t)
	t.Cleanup(func() { demo.Stop(syscall.SIGKILL) })
	testkit.Check(t, demo.Await(func() error { _, err := os.Stat(started); return err }))
	testkit.Check(t, syscall.Kill(-demo.PID(), syscall.SIGINT))
	if status := demo.Wait(); status != 0 {
		t.Errorf("exit status %d after Ctrl-C:\n%s", status, demo.Log())
	}
}

func takePictures(t *testing.T, tab *browser.Tab) {
	take := func(name string) { tab.Screenshot(filepath.Join(*screenshots, name+".png")) }
	testkit.Eventually(t, "the outage shows in the plots", func() bool {
		return regexp.MustCompile(`lag ([7-9]|\d\d)(\.\d)? s`).MatchString(tab.Text(".critical > .sink"))
	})
	tab.Resize(1360, 940)
	take("light")
	tab.Scheme("dark")
	tab.Click(".warning > .sink")
	take("dark")
	tab.Phone()
	take("phone-route")
	tab.Scheme("light")
	tab.Click(".back")
	take("phone")
}
