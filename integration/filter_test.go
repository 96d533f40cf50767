package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/testkit"
)

func TestFilterAndExpiryShareOutEveryEvent(t *testing.T) {
	t.Parallel()
	sink, expired, d := emulatedQueue(t), sharedTopic(t), newDeployment(t, testbed.SharedPostgres(t))
	sink.yaml += ", ttl: 1h, dead_letter: expired, filter: {aggregate_type: login, header: {channel: [sms, 7]}}"
	d.pipelineKeys = fmt.Sprintf("targets: {expired: {%s}}", expired.yaml)
	d.configure(polling(d.URL), sink)
	d.expect(0, "init")
	d.Exec(`INSERT INTO outbox (aggregate_type, aggregate_id, event_type, headers, created_at) VALUES
		('login',  'a', 'old',     '{"channel": "sms"}',  now() - interval '2 hours'),
		('login',  'a', 'fresh',   '{"channel": 7}',      now()),
		('login',  'a', 'mail',    '{"channel": "mail"}', now() - interval '2 hours'),
		('flight', 'a', 'other',   '{"channel": "sms"}',  now()),
		('login',  'a', 'past',    jsonb_build_object('channel', 'sms', 'expires_at', now() - interval '1 second'), now()),
		('login',  'a', 'future',  jsonb_build_object('channel', 'sms', 'expires_at', now() + interval '30 minutes'), now());
		INSERT INTO outbox (aggregate_type, aggregate_id, event_type, headers, created_at)
		SELECT 'login', (n % 50)::text, 'backlog', '{"channel": "sms"}', now() - interval '1 day' FROM generate_series(1, 3000) n`)
	d.drain()
	d.drain()
	types := func(from destination) (names string, backlog int) {
		for _, message := range testkit.Must(from.read())(t) {
			if name := message.Headers["event_type"]; name != "backlog" {
				names += name + " "
			} else if strings.HasPrefix(message.Headers["dead_letter_reason"], "expired at ") {
				backlog++
			}
		}
		return names, backlog
	}
	if names, _ := types(sink); names != "fresh future " {
		t.Errorf("the sink got %s", names)
	}
	if names, backlog := types(expired); names != "old past " || backlog != 3000 {
		t.Errorf("the target got %sand %d of the backlog", names, backlog)
	}
}
