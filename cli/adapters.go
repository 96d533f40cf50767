package cli

import (
	"github.com/relay/relay"
	"github.com/relay/relay/internal/config"
)

// Adapter is a type of source or sink that a config file can name in its key "type". [Source] and [Sink] make one.
// If two sources or two sinks have the same name, the later one is used.
type Adapter config.Adapter

// Source registers a type of source. See [Sink] for what the constructor takes and returns.
func Source[Config any, S relay.Source](name string, constructor func(Config) (S, error)) Adapter {
	return Adapter(config.SourceAdapter(name, constructor))
}

// Sink registers a type of sink.
//
// Config is a struct. Each field with a yaml tag is a key of the config file, and is zero if the file leaves the key out.
// docs/guides/embedding.md lists the field types and the other tags.
//
// The constructor checks the values, and must not connect to anything. relay reports each *relay.ConfigError
// that it returns at that key's line.
func Sink[Config any, S relay.Sink](name string, constructor func(Config) (S, error)) Adapter {
	return Adapter(config.SinkAdapter(name, constructor))
}

// register gives the adapters the form that the config's decoder takes.
func register(adapters []Adapter) config.Adapters {
	var list []config.Adapter
	for _, adapter := range adapters {
		list = append(list, config.Adapter(adapter))
	}
	return config.NewAdapters(list...)
}
