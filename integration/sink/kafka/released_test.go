package kafka_test

import (
	"fmt"
	"regexp"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/testkit"
)

// A successor fences by the transactional id, and finds a stored token's record by its text.
func TestReleasedTransactionalIDAndToken(t *testing.T) {
	p := newTopic(t, fakeBroker(t), 1)
	p.config.ExactlyOnce = true
	writer := testkit.Must(p.sink().Connect(t.Context(), relay.WriteOptions{Route: "app/events", Scope: "SCOPE", Calls: 1, Timeout: testkit.Patience, Warn: func(string, string) {}}))(t)
	defer writer.Close()
	transactor := writer.Features().Transactor
	token := testkit.Must(transactor.Prepare(t.Context()))(t)
	testkit.Check(t, transactor.Commit(t.Context()))

	var stored []string
	testkit.Check(t, p.broker.Scan("relay.transactions", func(record *kgo.Record) {
		stored = append(stored, fmt.Sprintf("%s: relay.transactions %d %s", record.Key, record.Offset, record.Value))
	}))
	if !regexp.MustCompile(`^relay.transactions 0 \w+$`).MatchString(token) || !slices.Equal(stored, []string{"relay-app/events-SCOPE: " + token}) {
		t.Errorf("the token is %q, and its topic has %q", token, stored)
	}
	client := testkit.Must(kgo.NewClient(kgo.SeedBrokers(p.broker.Address)))(t)
	defer client.Close()
	if ids := testkit.Must(kadm.NewClient(client).ListTransactions(t.Context(), nil, nil))(t).TransactionalIDs(); !slices.Equal(ids, []string{"relay-app/events-SCOPE"}) {
		t.Errorf("the broker knows the ids %q", ids)
	}
}
