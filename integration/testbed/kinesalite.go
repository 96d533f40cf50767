package testbed

import (
	"context"
	"fmt"
	"os/exec"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/kinesis"
	"github.com/aws/aws-sdk-go-v2/service/kinesis/types"

	"github.com/relay/relay/internal/testkit"
)

// Kinesalite emulates Kinesis, with splits and merges. No table can feed it, so tests put the records.
type Kinesalite struct {
	emulator
	Client *kinesis.Client
}

// kinesaliteServer replaces kinesalite's handler of a request's errors, which ends the server if a client dies in mid-request.
const kinesaliteServer = `
require("kinesalite")({createStreamMs: 0, updateStreamMs: 0, deleteStreamMs: 0, shardLimit: 1000})
  .on("request", request => request.removeAllListeners("error").on("error", () => {}))
  .listen(%d, "127.0.0.1")`

// StartKinesalite calls kinesalite as a library, because its own command listens on every interface.
func StartKinesalite() (*Kinesalite, error) {
	modules, err := installedFromNPM("kinesalite", "3.3.3")
	if err != nil {
		return nil, err
	}
	server, config, err := startEmulator("kinesalite", func(port int) *exec.Cmd {
		command := exec.Command("node", "-e", fmt.Sprintf(kinesaliteServer, port))
		command.Dir = modules
		return command
	})
	if err != nil {
		return nil, err
	}
	return &Kinesalite{server, kinesis.NewFromConfig(config)}, nil
}

var sharedKinesalite = share(StartKinesalite)

// SharedKinesalite is the emulator.
func SharedKinesalite(t testing.TB) *Kinesalite {
	t.Helper()
	return testkit.Must(sharedKinesalite())(t)
}

// NewStream creates a stream and returns its name.
func (k *Kinesalite) NewStream(t testing.TB, shards int32) string {
	t.Helper()
	name := Name(t)
	testkit.Must(k.Client.CreateStream(t.Context(), &kinesis.CreateStreamInput{StreamName: &name, ShardCount: &shards}))(t)
	k.AwaitActive(t, name)
	return name
}

// AwaitActive waits until a stream has been created, split or merged.
func (k *Kinesalite) AwaitActive(t testing.TB, name string) {
	t.Helper()
	testkit.Eventually(t, "the stream is active", func() bool {
		reply := testkit.Must(k.Client.DescribeStreamSummary(t.Context(), &kinesis.DescribeStreamSummaryInput{StreamName: &name}))(t)
		return reply.StreamDescriptionSummary.StreamStatus == types.StreamStatusActive
	})
}

// Put appends records under one partition key, in one request.
func (k *Kinesalite) Put(ctx context.Context, stream, key string, records ...string) error {
	input := &kinesis.PutRecordsInput{StreamName: &stream}
	for _, data := range records {
		input.Records = append(input.Records, types.PutRecordsRequestEntry{PartitionKey: &key, Data: []byte(data)})
	}
	reply, err := k.Client.PutRecords(ctx, input)
	if err == nil && *reply.FailedRecordCount > 0 {
		err = fmt.Errorf("%d records were refused", *reply.FailedRecordCount)
	}
	return err
}
