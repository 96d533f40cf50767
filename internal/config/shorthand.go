package config

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/relay/relay/format"
)

const shorthandPipeline = "default"

// Shorthand builds one pipeline, on the defaults, from --source and --sink.
func Shorthand(source string, sinks []string, adapters Adapters) (File, error) {
	var faults []error
	if !strings.HasPrefix(source, "postgres://") && !strings.HasPrefix(source, "postgresql://") {
		faults = append(faults, &Error{File: "--source", Problem: "give a URL like postgres://user@host:5432/database"})
		source = exampleSource
	}
	if len(sinks) == 0 {
		faults = append(faults, &Error{File: "--sink", Problem: sinkForms})
	}
	sinkNodes := mapping()
	for _, sink := range sinks {
		name, keys, err := shorthandSink(sink)
		if err != nil {
			faults = append(faults, err)
			continue
		}
		sinkNodes.Content = append(sinkNodes.Content, text(name), keys)
	}
	if len(sinkNodes.Content) == 0 {
		sinkNodes = mapping(text("stdout"), settings("type", "stdout")) // The source can still be checked.
	}
	pipeline := mapping(text("source"), settings("type", "postgres-poll", "url", source), text("sinks"), sinkNodes)
	d := &decoder{adapters: adapters}
	config, err := d.config(place{node: mapping(text("pipelines"), mapping(text(shorthandPipeline), pipeline))})
	for _, each := range leaves(err) {
		fault, _ := errors.AsType[*Error](each)
		flag := "--sink"
		if strings.HasPrefix(fault.Key, "pipelines."+shorthandPipeline+".source") {
			flag = "--source"
		}
		_, key := cutLast(fault.Key)
		faults = append(faults, &Error{File: flag, Key: key, Problem: fault.Problem})
	}
	if len(faults) > 0 {
		return File{}, errors.Join(faults...)
	}
	return config, nil
}

const sinkForms = "give stdout, kafka://host:port/topic, or an SQS queue's URL; " +
	"other sinks need a config, which `relay init --write-config` starts"

// queueURL matches ACCOUNT/NAME and the forms of emulators, so that a webhook is not sent requests signed for AWS.
var queueURL = regexp.MustCompile(`^https?://[^?#]+(/(\d+|queue)/[^/?#]+|\.fifo)/?$`)

func shorthandSink(sink string) (name string, keys *yaml.Node, err error) {
	if sink == "stdout" {
		return sink, settings("type", "stdout"), nil
	}
	if rest, isKafka := strings.CutPrefix(sink, "kafka://"); isKafka {
		brokers, topic, _ := strings.Cut(rest, "/")
		if unescaped, err := url.PathUnescape(topic); err == nil {
			topic = unescaped
		}
		return routeName("kafka", topic, brokers+"/"+topic), settings("type", "kafka", "brokers", brokers, "topic", topic), nil
	}
	if queueURL.MatchString(sink) {
		return routeName("sqs", path.Base(sink), sink), settings("type", "sqs", "queue_url", sink), nil
	}
	return "", nil, &Error{File: "--sink", Problem: sinkForms}
}

// routeName ends in a hash of the whole address, so that two sinks never share a checkpoint.
func routeName(kind, label, address string) string {
	label = strings.Map(func(char rune) rune {
		if format.IsNameChar(char) {
			return char
		}
		return -1
	}, label)
	sum := sha256.Sum256([]byte(address))
	return fmt.Sprintf("%s-%.60s-%x", kind, label, sum[:4])
}

// text returns a node whose value is not searched for variables.
func text(value string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: strings.ReplaceAll(value, "${", "$${")}
}

func mapping(content ...*yaml.Node) *yaml.Node {
	return &yaml.Node{Kind: yaml.MappingNode, Content: content}
}

func settings(keysAndValues ...string) *yaml.Node {
	node := mapping()
	for _, word := range keysAndValues {
		node.Content = append(node.Content, text(word))
	}
	return node
}
