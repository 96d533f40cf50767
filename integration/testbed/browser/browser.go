// Package browser drives headless Chromium for tests. Only tests may import it.
package browser

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"

	"github.com/relay/relay/internal/testkit"
)

// Tab is a browser with one page. Its methods fail the test on an error.
type Tab struct {
	t   testing.TB
	ctx context.Context

	mutex                sync.Mutex
	requests, complaints []string
}

func findChromium() (string, error) {
	if chosen := os.Getenv("RELAY_TEST_CHROMIUM"); chosen != "" {
		return chosen, nil
	}
	for _, name := range []string{"chromium", "chromium-browser", "google-chrome"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("chromium is %w", testkit.ErrUnavailable)
}

// Open shows a page on a desktop. When the test ends, it fails if a script has
// thrown, the page has broken its own policy, or a request has gone outside origin.
func Open(t testing.TB, origin string) *Tab {
	t.Helper()
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(testkit.Must(findChromium())(t)), chromedp.StartTimeout(testkit.Patience),
		chromedp.DisableGPU, chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-lcd-text", true),
		// No name resolves, so neither the page nor the browser can leave the machine.
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0))
	allocator, free := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(free)
	tab := &Tab{t: t}
	ctx, closeTab := chromedp.NewContext(allocator, chromedp.WithListener(tab.note))
	t.Cleanup(closeTab)
	t.Cleanup(func() { tab.judge(origin) })
	tab.ctx = ctx
	testkit.Check(t, chromedp.Do(ctx)) // The browser lives as long as the context of its first action.
	tab.Resize(1360, 900)
	tab.Scheme("light")
	tab.Go(origin)
	return tab
}

func (b *Tab) note(event any) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	switch event := event.(type) {
	case *network.EventRequestWillBeSent:
		b.requests = append(b.requests, event.Request.Method+" "+event.Request.URL)
	case *runtime.EventExceptionThrown:
		complaint := event.ExceptionDetails.Text
		if thrown := event.ExceptionDetails.Exception; thrown != nil {
			complaint += " " + thrown.Description
		}
		b.complaints = append(b.complaints, complaint)
	case *log.EventEntryAdded:
		// Tests stop the server on purpose, and the browser fetches the icon when it likes. So only a missing file counts.
		if event.Entry.Level == "error" && (event.Entry.Source != "network" || strings.Contains(event.Entry.Text, "status of 404")) {
			b.complaints = append(b.complaints, event.Entry.Text+" "+event.Entry.URL)
		}
	}
}

// Forgive waits for a complaint that the test has provoked, and drops it.
func (b *Tab) Forgive(text string) {
	b.t.Helper()
	testkit.Eventually(b.t, "the browser complains of "+text, func() bool {
		b.mutex.Lock()
		defer b.mutex.Unlock()
		before := len(b.complaints)
		b.complaints = slices.DeleteFunc(b.complaints, func(complaint string) bool { return strings.Contains(complaint, text) })
		return len(b.complaints) < before
	})
}

func (b *Tab) judge(origin string) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	for _, complaint := range b.complaints {
		b.t.Errorf("the browser complained: %s", complaint)
	}
	own := func(request string) bool { return strings.HasPrefix(request, "GET "+origin) }
	if !slices.ContainsFunc(b.requests, own) {
		b.t.Error("no request was seen")
	}
	for _, request := range slices.DeleteFunc(b.requests, own) {
		b.t.Errorf("the page asked for %s", request)
	}
}

func run[Value any](b *Tab, action chromedp.Action[Value]) Value {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, testkit.Patience)
	defer cancel()
	return testkit.Must(chromedp.Run(ctx, action))(b.t)
}

// Go loads a page.
func (b *Tab) Go(url string) { b.t.Helper(); run(b, chromedp.Navigate(url)) }

// Reload loads the page again, at the address that it has now.
func (b *Tab) Reload() { b.t.Helper(); run(b, chromedp.Reload()) }

// Resize sets the window's size in pixels.
func (b *Tab) Resize(width, height int64) {
	b.t.Helper()
	run(b, chromedp.EmulateViewport(width, height))
}

// Phone makes the window a small phone's.
func (b *Tab) Phone() {
	b.t.Helper()
	run(b, chromedp.EmulateViewport(360, 740, chromedp.EmulateMobile, chromedp.EmulateScale(2)))
}

// Scheme prefers "light" or "dark".
func (b *Tab) Scheme(scheme string) {
	b.t.Helper()
	features := []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}}
	testkit.Must(chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{Features: features}))(b.t)
}

// Click clicks the first element that matches, once it is visible.
func (b *Tab) Click(selector string) { b.t.Helper(); run(b, chromedp.Click(chromedp.CSS(selector))) }

// Type presses keys in an element.
func (b *Tab) Type(selector, keys string) {
	b.t.Helper()
	run(b, chromedp.SendKeys(chromedp.CSS(selector), keys))
}

// Eval returns the value of a JavaScript expression.
func Eval[Value any](b *Tab, expression string) Value {
	b.t.Helper()
	return run(b, chromedp.Evaluate[Value](expression, chromedp.EvalAwaitPromise))
}

// Count is the number of elements that match.
func (b *Tab) Count(selector string) int {
	b.t.Helper()
	return Eval[int](b, fmt.Sprintf("document.querySelectorAll(%q).length", selector))
}

// Text is what a reader can see of the elements that match.
func (b *Tab) Text(selector string) string {
	b.t.Helper()
	return Eval[string](b, fmt.Sprintf("[...document.querySelectorAll(%q)].filter(e => e.checkVisibility()).map(e => e.innerText).join('\\n')", selector))
}

// Await waits until the elements that match show all the texts.
func (b *Tab) Await(selector string, texts ...string) {
	b.t.Helper()
	testkit.Check(b.t, testkit.Until(func() error {
		shown := b.Text(selector)
		for _, text := range texts {
			if !strings.Contains(shown, text) {
				return fmt.Errorf("%s does not show %q in %.3000q", selector, text, shown)
			}
		}
		return nil
	}))
}
