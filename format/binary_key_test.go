package format

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay"
)

func TestKeyThatIsNotUTF8IsHexOutsideAKafkaKey(t *testing.T) {
	event := &relay.Event{ID: "e", AggregateID: "\xff\x00"}
	for _, name := range []string{"raw", "envelope", "cloudevents", "debezium"} {
		if key, _ := newEncoder(t, Keys{Format: name}, Attributes).AppendKey(t.Context(), nil, event); string(key) != event.AggregateID {
			t.Errorf("%s: the key is %q", name, key)
		}
		message := encode(t, Keys{Format: name}, Attributes, event)
		text := fmt.Sprint(message.Headers, string(message.Body))
		if !strings.Contains(text, `\xff00`) || strings.ContainsRune(text, '\ufffd') || strings.Contains(text, `\ufffd`) {
			t.Errorf("%s: %q", name, text)
		}
	}
}
