package endpoint

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/format"
	"github.com/relay/relay/internal/testkit"
	"github.com/relay/relay/sink/internal/encodertest"
)

func TestEncoderErrors(t *testing.T) {
	encodertest.Run(t, func(t *testing.T, encoder format.Encoder) (relay.Writer, func() string) {
		var mutex sync.Mutex
		var ids []string
		server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
			mutex.Lock()
			defer mutex.Unlock()
			ids = append(ids, request.Header.Get("Relay-Id"))
		}))
		t.Cleanup(server.Close)
		w := &writer{sink: &Sink{Address: testkit.Must(ParseAddress(server.URL))(t)}, encoder: encoder, transport: &http.Transport{}}
		t.Cleanup(w.Close)
		return w, func() string {
			mutex.Lock()
			defer mutex.Unlock()
			return strings.Join(ids, " ")
		}
	})
}
