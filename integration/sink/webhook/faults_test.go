package webhook_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/hooktest"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/sink/webhook"
)

// withSecrets has one in each part of a URL that can hold one.
func withSecrets(origin string) string {
	return strings.Replace(origin, "://", "://"+sinkdriver.Secret+":"+sinkdriver.Secret+"@", 1) + "/" + sinkdriver.Secret + "?key=" + sinkdriver.Secret
}

// answer echoes the request's URL, as error pages do.
func answer(status int, headers ...string) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, r *http.Request) bool {
		for i := 0; i < len(headers); i += 2 {
			w.Header().Set(headers[i], headers[i+1])
		}
		http.Error(w, "cannot POST "+r.RequestURI, status)
		return true
	}
}

func expectFailure(t *testing.T, driver *sinkdriver.Driver, outcome, text string) relay.Result {
	t.Helper()
	result := driver.Expect(outcome, sinkdriver.Events("a")...)[0]
	if got := result.Err.Error(); !strings.Contains(got, text) || strings.Contains(got, sinkdriver.Secret) {
		t.Errorf("got %q, want %q and no secret", got, text)
	}
	return result
}

func TestStatusesAreClassifiedAndNoRedirectIsFollowed(t *testing.T) {
	receiver, elsewhere := hooktest.Start(t), hooktest.Start(t)
	driver := sinkdriver.Connect(t, newSink(t, receiver, webhook.Config{URL: withSecrets(receiver.URL)}))
	for outcome, statuses := range map[string][]int{
		"retry": {408, 409, 425, 500, 502, 503, 504, 599}, "throttled": {429}, "rejected": {400, 413, 414, 422, 431},
		"misconfigured": {301, 302, 303, 307, 308, 401, 403, 404, 405, 410, 415, 418},
	} {
		for _, status := range statuses {
			receiver.Fail(answer(status, "Location", elsewhere.URL+"/"+sinkdriver.Secret))
			receiver.Requests.Store(0)
			result := expectFailure(t, driver, outcome, fmt.Sprint(receiver.URL, " answered ", status))
			if atGateway := status == http.StatusBadGateway || status == http.StatusGatewayTimeout; result.TimedOut != atGateway {
				t.Errorf("%d: TimedOut is %t", status, result.TimedOut)
			}
			if receiver.Requests.Load() != 1 || elsewhere.Requests.Load() != 0 {
				t.Errorf("%d: %d requests, and %d elsewhere", status, receiver.Requests.Load(), elsewhere.Requests.Load())
			}
		}
	}
	receiver.Fail(answer(http.StatusAccepted))
	driver.Expect("accepted", sinkdriver.Events("a")...)
}

func TestRetiredURLGetsNoMoreRequests(t *testing.T) {
	receiver := hooktest.Start(t)
	sink := newSink(t, receiver, webhook.Config{URL: withSecrets(receiver.URL)})
	receiver.Fail(answer(http.StatusNotFound))
	expectFailure(t, sinkdriver.Connect(t, sink), "misconfigured", "404")
	receiver.Fail(answer(http.StatusGone))
	expectFailure(t, sinkdriver.Connect(t, sink), "misconfigured", "410")
	sinkdriver.ExpectNoConnection(t, sink, relay.Misconfigured, "410 Gone, so relay sends nothing until")
}

func TestMissingURLIsTheFaultOfTheEventThatChoseIt(t *testing.T) {
	receiver, driver := connect(t, webhook.Config{URL: "/{event_type}"})
	receiver.Fail(answer(http.StatusNotFound))
	expectFailure(t, driver, "rejected", "this event chose")
}

func TestRetryAfter(t *testing.T) {
	receiver, driver := connect(t, webhook.Config{})
	for value, want := range map[string]time.Duration{
		"7": 7 * time.Second, "0": 0, "Sun, 01 Mar 2020 10:01:30 GMT": 90 * time.Second, "Sun, 01 Mar 2020 09:00:00 GMT": 0, strings.Repeat("9", 30): (1<<32 - 1) * time.Second,
	} {
		for _, status := range []int{429, 503, 413} {
			receiver.Fail(answer(status, "Retry-After", value, "Date", "Sun, 01 Mar 2020 10:00:00 GMT"))
			if got := expectFailure(t, driver, "throttled", "asked for a wait").RetryAfter; got != want {
				t.Errorf("%q gave %s, want %s", value, got, want)
			}
		}
	}
	for _, value := range []string{"-5", "soon", "1.5", sinkdriver.Secret} {
		receiver.Fail(answer(http.StatusServiceUnavailable, "Retry-After", value))
		if got := expectFailure(t, driver, "retry", "503").RetryAfter; got != 0 {
			t.Errorf("%q gave %s", value, got)
		}
	}
}

func TestBrokenRepliesAreNeitherQuotedNorRetried(t *testing.T) {
	receiver := hooktest.Start(t)
	driver := sinkdriver.Connect(t, newSink(t, receiver, webhook.Config{URL: withSecrets(receiver.URL)}))
	for _, reply := range []string{"", sinkdriver.Secret + "\r\n\r\n", "HTTP/1.1 200 OK\r\n" + sinkdriver.Secret + "\r\n\r\n", "HTTP/1.1 500 " + sinkdriver.Secret + "\r\n\r\n"} {
		// net/http would send again only on a connection that it has used before.
		receiver.Fail(nil)
		driver.Expect("accepted", sinkdriver.Events("a")...)
		receiver.Requests.Store(0)
		receiver.Fail(func(w http.ResponseWriter, _ *http.Request) bool {
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				_, _ = conn.Write([]byte(reply))
				_ = conn.Close()
			}
			return true
		})
		if expectFailure(t, driver, "retry", receiver.URL); receiver.Requests.Load() != 1 {
			t.Errorf("%d requests after the reply %q", receiver.Requests.Load(), reply)
		}
	}
}

func TestEndlessReplyIsNotReadToItsEnd(t *testing.T) {
	receiver, driver := connect(t, webhook.Config{})
	receiver.Fail(func(w http.ResponseWriter, _ *http.Request) bool {
		for err := error(nil); err == nil; {
			_, err = w.Write(make([]byte, 4096))
		}
		return true
	})
	if driver.Publish(t.Context(), relay.Lane{}, sinkdriver.Events("a"))[0].Outcome != relay.Accepted {
		t.Error("not accepted")
	}
}

func TestConnectFailures(t *testing.T) {
	receiver, files := secured(t)
	expect := func(origin string, files *webhook.TLS, outcome relay.Outcome, text string) {
		t.Helper()
		sinkdriver.ExpectNoConnection(t, newSink(t, receiver, webhook.Config{URL: withSecrets(origin), TLS: files}), outcome, text)
	}
	expect(receiver.URL, nil, relay.Misconfigured, "unknown authority")
	expect(receiver.URL, &webhook.TLS{CAFile: files.CAFile, ServerName: "other"}, relay.Misconfigured, "other")
	plain := hooktest.Start(t)
	expect(strings.Replace(plain.URL, "http:", "https:", 1), nil, relay.Misconfigured, "check url and tls")
	plain.Close()
	expect(plain.URL, nil, relay.Retry, "refused")

	stranger := testbed.NewCertificate(t)
	unknown := newSink(t, receiver, webhook.Config{TLS: &webhook.TLS{CAFile: files.CAFile, CertFile: stranger.CertFile, KeyFile: stranger.KeyFile}})
	sinkdriver.ExpectNoConnection(t, unknown, relay.Misconfigured, "certificate")
}
