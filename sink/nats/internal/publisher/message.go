package publisher

import (
	"errors"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/relay/relay"
	"github.com/relay/relay/dedupe"
	"github.com/relay/relay/format"
)

const (
	// maxSubject leaves room in the protocol's line of 4,096 bytes, past which the server hangs up.
	maxSubject = 1024

	encodingHeader = "encoding"
	packedHeader   = "headers"
)

var errSubject = errors.New("a subject is at most 1,024 bytes of words with one dot between them, has no space, * or >, and does not begin with $ or _")

// CheckSubject also keeps an event from addressing the server's own API, or another client's inbox.
func CheckSubject(subject string) error {
	if len(subject) > maxSubject || !utf8.ValidString(subject) || slices.Contains(strings.Split(subject, "."), "") || subject[0] == '$' || subject[0] == '_' ||
		strings.ContainsFunc(subject, func(char rune) bool {
			return char == '*' || char == '>' || unicode.IsSpace(char) || unicode.IsControl(char)
		}) {
		return errSubject
	}
	return nil
}

// message packs the headers that NATS would refuse, alter or obey into one, as a JSON object.
func (w *writer) message(subject string, event *relay.Event, encoded format.Message) *nats.Msg {
	message := &nats.Msg{Subject: subject, Data: encoded.Body, Header: make(nats.Header, len(encoded.Headers)+2)}
	packed := map[string]string{}
	for _, header := range encoded.Headers {
		if fitName(header.Name) && fitValue(header.Value) {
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

func fitName(name string) bool {
	// Clients take an empty message with a Status for the server's own, and never show it.
	lower := strings.ToLower(name)
	if name == "" || name == encodingHeader || name == packedHeader || name == "Status" || strings.HasPrefix(lower, "nats-") || strings.HasPrefix(lower, "kv-") {
		return false
	}
	return !strings.ContainsFunc(name, func(char rune) bool {
		return char <= ' ' || char > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, char)
	})
}

func fitValue(value string) bool {
	return value != "" && value == strings.TrimSpace(value) && !strings.ContainsFunc(value, unicode.IsControl)
}
