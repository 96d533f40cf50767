// Command custom-sink is the relay command with a sink of its own.
//
//	cd examples/custom-sink
//	export DATABASE_URL=postgres://localhost/app
//	go run . init && go run . run
package main

import (
	"github.com/relay/relay/cli"
	"github.com/relay/relay/source/postgres"
)

func main() {
	cli.Main(
		cli.Source("postgres-poll", postgres.NewPoll),
		cli.Sink("files", newSink),
	)
}
