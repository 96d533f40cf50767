package endpoint

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
)

// maxHeaderBytes is more than servers usually take, and they may hang up instead of answering 431.
const maxHeaderBytes = 64 << 10

var (
	// plainName matches names that arrive unchanged. HTTP ignores letter case, and some proxies drop a name with an underscore.
	plainName  = regexp.MustCompile(`^[a-z0-9]+(-[a-z0-9]+)*$`)
	headerName = regexp.MustCompile(`^[\w-]+$`)
	usedName   = regexp.MustCompile(`(?i)^((relay|webhook|ce|content)-.*|host|connection|keep-alive|upgrade|` +
		`te|trailer|transfer-encoding|expect|idempotency-key|traceparent|tracestate|baggage)$`)
)

// IsFreeHeader reports whether the config may set a header of this name.
func IsFreeHeader(name string) bool {
	return headerName.MatchString(name) && !usedName.MatchString(name)
}

// request builds an event's request. An error rejects the event.
func (w *writer) request(ctx context.Context, event *relay.Event, message format.Message) (*http.Request, error) {
	location, _, err := w.sink.Address.resolve(event)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, location, bytes.NewReader(message.Body))
	if err != nil {
		return nil, errors.New("its values make no URL") // The cause would quote it.
	}
	header := request.Header
	if size := w.addEventHeaders(header, message.Headers); size > maxHeaderBytes {
		return nil, fmt.Errorf("its headers would take %d bytes, and the limit is %d", size, maxHeaderBytes)
	}
	switch {
	case message.Body == nil:
		header.Set("Relay-Encoding", "null")
	case message.ContentType != "":
		header.Set("Content-Type", message.ContentType)
	default:
		header.Set("Content-Type", format.MediaType(event, message.Body))
	}
	header.Set("User-Agent", "relay")
	for _, credential := range w.sink.Credentials {
		header.Set(credential.Name, credential.Value)
	}

	id, timestamp := dedupe.TransportID(w.scope, event.Sequence, event.ID), strconv.FormatInt(time.Now().Unix(), 10)
	header.Set("Webhook-Id", id)
	header.Set("Webhook-Timestamp", timestamp)
	if len(w.sink.Keys) > 0 {
		header.Set("Webhook-Signature", sign(w.sink.Keys, id, timestamp, message.Body))
	}
	// Under its canonical spelling, net/http would take this as permission to send the request again by itself.
	header["idempotency-key"] = []string{id}
	return request, nil
}

// addEventHeaders keeps the writer's headers under a prefix, so that none can pass for a
// credential or steer a proxy. Only the W3C's tracing headers keep their names.
func (w *writer) addEventHeaders(header http.Header, headers []relay.Header) (size int) {
	set := func(name, value string) {
		header.Set(name, value)
		size += len(name) + len(value) + len(": \r\n")
	}
	packed := url.Values{}
	for _, each := range headers {
		switch name := each.Name; {
		case w.sink.Format.IsCloudEvents() && name == "content-type":
		case w.sink.Format.IsCloudEvents() && strings.HasPrefix(name, "ce-"), isTracing(each):
			set(name, each.Value)
		case format.Reserved(name):
			set("Relay-"+strings.ReplaceAll(name, "_", "-"), format.EscapeHeader(each.Value))
		case plainName.MatchString(name):
			set("Relay-Header-"+name, format.EscapeHeader(each.Value))
		default:
			packed.Set(name, each.Value)
		}
	}
	if len(packed) > 0 {
		set("Relay-Headers", packed.Encode())
	}
	return size
}

func isTracing(header relay.Header) bool {
	return (header.Name == "traceparent" || header.Name == "tracestate" || header.Name == "baggage") &&
		header.Value == strings.TrimSpace(header.Value) && IsPrintable(header.Value)
}

// IsPrintable reports whether text has only printable ASCII characters, which a header can hold as they are.
func IsPrintable(text string) bool {
	return !strings.ContainsFunc(text, func(char rune) bool { return char < ' ' || char > '~' })
}
