package format

import (
	"encoding/json"
	"net/url"
	"time"

	"github.com/relay/relay"
)

// Identity is what a message says of the event that it was made from.
type Identity struct {
	// ID is empty if the message has none, as in the raw and debezium formats on a sink without headers.
	ID string
	// Time is zero if the message has none.
	Time time.Time
	// Replay is empty unless a replay sent the message.
	Replay string
}

// Receipt describes the message at an offset of a log, for a writer's Reread.
func (i Identity) Receipt(log, offset string) relay.Receipt {
	return relay.Receipt{ID: i.ID, Replayed: i.Replay != "", Written: i.Time, Log: log, Offset: offset}
}

// Identify reads a message in any format. The function header returns the header of exactly that name, or "".
// It is nil for a message without headers.
func Identify(header func(name string) string, body []byte) Identity {
	for _, prefix := range []string{"", kafkaPrefix, httpPrefix} {
		if header != nil && header(prefix+HeaderID) != "" {
			return identifyByHeaders(header, prefix)
		}
	}
	return identifyByBody(body)
}

func identifyByHeaders(header func(name string) string, prefix string) Identity {
	value := func(name string) string {
		text := header(prefix + name)
		if prefix != httpPrefix {
			return text
		}
		if decoded, err := url.PathUnescape(text); err == nil {
			return decoded
		}
		return text
	}
	return identity(value(HeaderID), value(HeaderTime), value(HeaderReplay))
}

// identifyByBody reads a structured CloudEvent or an envelope.
func identifyByBody(body []byte) Identity {
	// These are maps because a struct's fields would match a writer's header in any letter case.
	var members, headers map[string]json.RawMessage
	if json.Unmarshal(body, &members) != nil {
		return Identity{}
	}
	text := func(value json.RawMessage) (text string) {
		_ = json.Unmarshal(value, &text) // Anything but a string counts as absent.
		return text
	}
	id, written := text(members[HeaderID]), text(members[HeaderTime])
	if members["specversion"] != nil {
		return identity(id, written, text(members[HeaderReplay]))
	}
	if members[HeaderAggregateID] == nil || members[HeaderSequence] == nil || json.Unmarshal(members["headers"], &headers) != nil {
		return Identity{}
	}
	return identity(id, written, text(headers[HeaderReplay]))
}

func identity(id, written, replay string) Identity {
	at, _ := time.Parse(time.RFC3339Nano, written) // The zero time if there is none.
	return Identity{ID: id, Time: at, Replay: replay}
}
