package kafka_test

import (
	"bytes"
	"testing"

	"github.com/relay/relay"
	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/sinkdriver"
	"github.com/relay/relay/internal/testkit"
)

func (p *topic) connectTransactor() (*sinkdriver.Driver, relay.Transactor) {
	p.config.ExactlyOnce = true
	driver := p.connect()
	transactor := driver.Writer.Features().Transactor
	return driver, transactor
}

func TestSuccessorLearnsTheLastTransactionsFateAndFencesItsWriter(t *testing.T) {
	p, events := newTopic(t, testbed.SharedKafka(t), 1), sinkdriver.Events("a", "a", "a")
	driver, first := p.connectTransactor()
	driver.Expect("accepted", events[0])
	committed := testkit.Must(first.Prepare(t.Context()))(t)
	testkit.Check(t, first.Commit(t.Context()))
	driver.Expect("accepted", events[1])
	abandoned := testkit.Must(first.Prepare(t.Context()))(t)

	driver, second := p.connectTransactor()
	if first.Commit(t.Context()) == nil {
		t.Error("a fenced writer committed")
	}
	if !testkit.Must(second.Committed(t.Context(), committed))(t) || testkit.Must(second.Committed(t.Context(), abandoned))(t) {
		t.Error("the fates are wrong")
	}
	driver.Expect("accepted", events[2])
	testkit.Must(second.Prepare(t.Context()))(t)
	testkit.Check(t, second.Commit(t.Context()))
	p.expectLog("e1 e3")
}

func TestTransactionOutlivesARecordThatTheBrokerRefuses(t *testing.T) {
	p, events := newTopic(t, testbed.SharedKafka(t), 1), sinkdriver.Events("a", "b", "c")
	p.config.Compression, events[1].Payload = "none", bytes.Repeat([]byte("x"), 5000)
	driver, transactor := p.connectTransactor()
	testkit.Check(t, p.broker.SetMessageLimit(p.config.Topic, 4000))
	p.awaitRefusalOf(events[1].Payload)
	driver.Expect("accepted rejected retry", events...)
	driver.Expect("accepted", events[2])
	testkit.Must(transactor.Prepare(t.Context()))(t)
	testkit.Check(t, transactor.Commit(t.Context()))
	p.expectLog("e1 e3")
}
