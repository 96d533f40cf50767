package producer

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/relay/relay/internal/testkit"
)

// stubBroker answers the few requests of an idempotent producer. It is for tests that must reach into a writer.
type stubBroker struct {
	address    *net.TCPAddr
	partitions atomic.Int32

	mutex sync.Mutex
	ids   []string
}

func startStubBroker(t *testing.T, partitions int32) *stubBroker {
	listener := testkit.Must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))(t)
	t.Cleanup(func() { _ = listener.Close() })
	b := &stubBroker{}
	b.address, _ = listener.Addr().(*net.TCPAddr)
	b.partitions.Store(partitions)
	ctx := t.Context()
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(ctx, func() { _ = conn.Close() })
			go b.serve(conn)
		}
	}()
	return b
}

// stored lists the ids of the records that have been produced.
func (b *stubBroker) stored() string {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return strings.Join(b.ids, " ")
}

func (b *stubBroker) serve(conn net.Conn) {
	defer conn.Close()
	for {
		var size uint32
		if binary.Read(conn, binary.BigEndian, &size) != nil {
			return
		}
		frame := kbin.Reader{Src: make([]byte, size)}
		if _, err := io.ReadFull(conn, frame.Src); err != nil {
			return
		}
		request := kmsg.RequestForKey(frame.Int16())
		request.SetVersion(frame.Int16())
		reply := kbin.AppendInt32(make([]byte, 4), frame.Int32())
		frame.NullableString() // The client's id.
		if request.IsFlexible() {
			kmsg.SkipTags(&frame)
		}
		if request.ReadFrom(frame.Src) != nil {
			return
		}
		reply = b.answer(request).AppendTo(reply)
		binary.BigEndian.PutUint32(reply, uint32(len(reply)-4))
		if _, err := conn.Write(reply); err != nil {
			return
		}
	}
}

func (b *stubBroker) answer(request kmsg.Request) kmsg.Response {
	response := request.ResponseKind()
	switch reply := response.(type) {
	case *kmsg.ApiVersionsResponse:
		// The replies of these versions have no tags in their header.
		for key, version := range map[kmsg.Key]int16{kmsg.Produce: 8, kmsg.Metadata: 8, kmsg.InitProducerID: 1, kmsg.DescribeConfigs: 2} {
			reply.ApiKeys = append(reply.ApiKeys, kmsg.ApiVersionsResponseApiKey{ApiKey: int16(key), MaxVersion: version})
		}
	case *kmsg.MetadataResponse:
		reply.Brokers = []kmsg.MetadataResponseBroker{{Host: "127.0.0.1", Port: int32(b.address.Port)}}
		reply.Topics = []kmsg.MetadataResponseTopic{{Topic: new("events")}}
		for number := range b.partitions.Load() {
			partition := kmsg.MetadataResponseTopicPartition{Partition: number, Replicas: []int32{0}, ISR: []int32{0}}
			reply.Topics[0].Partitions = append(reply.Topics[0].Partitions, partition)
		}
	case *kmsg.InitProducerIDResponse:
		reply.ProducerID = 1
	case *kmsg.ProduceResponse:
		produce, _ := request.(*kmsg.ProduceRequest)
		reply.Topics = []kmsg.ProduceResponseTopic{{Topic: "events"}}
		for _, partition := range produce.Topics[0].Partitions {
			b.store(partition.Records)
			reply.Topics[0].Partitions = append(reply.Topics[0].Partitions, kmsg.ProduceResponseTopicPartition{Partition: partition.Partition})
		}
	}
	return response
}

// store takes an uncompressed batch. The first header of each record is its id.
func (b *stubBroker) store(encoded []byte) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	var batch kmsg.RecordBatch
	_ = batch.ReadFrom(encoded) // A bad batch has no records, which the test notices.
	for rest := batch.Records; len(rest) > 0; {
		length, prefix := kbin.Varint(rest)
		var record kmsg.Record
		_ = record.ReadFrom(rest)
		b.ids = append(b.ids, string(record.Headers[0].Value))
		rest = rest[prefix+int(length):]
	}
}
