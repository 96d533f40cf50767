// Command custom-source is relay with a source of its own, which follows a JSON-lines file.
// docs/guides/writing-a-source.md explains it.
package main

import (
	"errors"

	"github.com/relay/relay"
	"github.com/relay/relay/cli"
	"github.com/relay/relay/sink/stdout"
	"github.com/relay/relay/source/postgres"
)

func main() {
	cli.Main(cli.Source("jsonl", New), cli.Sink("stdout", stdout.New))
}

// Config has the keys of the source "jsonl".
type Config struct {
	// Path is the file to follow. Required.
	Path string `yaml:"path" relay:"reads"`
	// A file cannot keep checkpoints and leases, so the key "url" names a Postgres database for them.
	postgres.StoresConfig `yaml:",inline"`
}

// New checks the config. It opens nothing.
func New(config Config) (*Source, error) {
	stores, err := postgres.NewStores(config.StoresConfig)
	if config.Path == "" {
		err = errors.Join(err, &relay.ConfigError{Key: "path", Problem: "required; give the path of a JSON-lines file"})
	}
	if err != nil {
		return nil, err
	}
	features := relay.SourceFeatures{Provisioner: stores, Check: stores.Check}
	return &Source{path: config.Path, store: stores.Store, features: features}, nil
}
