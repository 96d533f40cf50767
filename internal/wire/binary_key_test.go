package wire_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/wire"
)

func TestKeyThatIsNotUTF8IsHexOutsideAKafkaKey(t *testing.T) {
	event := &relay.Event{ID: "e", AggregateID: "\xff\x00"}
	for _, name := range []string{"raw", "envelope", "cloudevents", "debezium"} {
		format, err := wire.ParseFormat(wire.Keys{Format: name}, wire.Raw, wire.Attributes)
		if err != nil {
			t.Fatal(err)
		}
		if key, _ := format.AppendKey(nil, event); string(key) != event.AggregateID {
			t.Errorf("%s: the key is %q", name, key)
		}
		message := format.Message(event)
		text := fmt.Sprint(message.Headers, string(message.Body))
		if !strings.Contains(text, `\xff00`) || strings.ContainsRune(text, '\ufffd') || strings.Contains(text, `\ufffd`) {
			t.Errorf("%s: %q", name, text)
		}
	}
}
