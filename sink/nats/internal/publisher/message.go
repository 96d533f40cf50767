package publisher

import (
	"strings"
	"unicode"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
)

const (
	encodingHeader = "encoding"
	packedHeader   = "headers"
)

// message packs the headers that NATS would refuse, alter or obey into one, as a JSON object.
func (w *writer) message(subject string, event *relay.Event, encoded format.Message) *nats.Msg {
	message := &nats.Msg{Subject: subject, Data: encoded.Body, Header: make(nats.Header, len(encoded.Headers)+2)}
	packed := map[string]string{}
	for _, header := range encoded.Headers {
		if validName(header.Name) && validValue(header.Value) {
			message.Header.Set(header.Name, header.Value)
		} else {
			packed[header.Name] = header.Value
		}
	}
	if len(packed) > 0 {
		message.Header.Set(packedHeader, string(format.JSON(packed)))
	}
	if encoded.Body == nil {
		message.Header.Set(encodingHeader, "null")
	}
	message.Header.Set(jetstream.MsgIDHeader, dedupe.TransportID(w.options.Scope, event.Sequence, event.ID))
	return message
}

func validName(name string) bool {
	// Clients take an empty message with a Status for the server's own, and never show it.
	lower := strings.ToLower(name)
	reserved := name == encodingHeader || name == packedHeader || name == "Status"
	if name == "" || reserved || strings.HasPrefix(lower, "nats-") || strings.HasPrefix(lower, "kv-") {
		return false
	}
	return !strings.ContainsFunc(name, func(char rune) bool {
		return char <= ' ' || char > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, char)
	})
}

func validValue(value string) bool {
	return value != "" && value == strings.TrimSpace(value) && !strings.ContainsFunc(value, unicode.IsControl)
}
