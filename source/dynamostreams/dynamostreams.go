// Package dynamostreams reads events from a DynamoDB table's changes, either
// from its own stream or from the Kinesis stream that it feeds.
package dynamostreams

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/internal/state/dynamostore"
	"github.com/relay/relay/source/dynamostreams/internal/capture"
	"github.com/relay/relay/source/dynamostreams/internal/service"
	"github.com/relay/relay/source/dynamostreams/internal/shards"
)

// TableConfig has the keys that both sources share. A zero value means the default.
// Credentials come from the AWS SDK's default chain.
type TableConfig struct {
	// Table is the table's name. Required.
	Table string `yaml:"table" relay:"table,label"`
	// Region is the table's region. The default is the environment's, and then with an endpoint "us-east-1".
	Region string `yaml:"region"`
	// Endpoint is the address for the table and the state table. The default is the environment's, then the region's.
	Endpoint string `yaml:"endpoint"`
	// StreamEndpoint is the address for Streams or Kinesis. The default is that of "endpoint".
	StreamEndpoint string `yaml:"stream_endpoint"`
	// RoleARN is a role to assume with the credentials of the AWS SDK's default chain. The default is none.
	RoleARN string `yaml:"role_arn"`
	// Capture is "attribute", "outbox" or "changes"; see docs/reference/dynamodb.md. The default is "attribute".
	Capture string `yaml:"capture" choices:"attribute,outbox,changes"`
	// Attribute names the attribute that holds an item's events, with `capture: attribute`. The default is "outbox".
	Attribute string `yaml:"attribute" relay:"content"`
	// WithoutEventType is what `capture: outbox` does with a new item that has no "event_type": "ignore" it, "reject" it, or
	// "detect" whether it looks like an event; see docs/reference/dynamodb.md#single-table-designs. The default is "detect".
	WithoutEventType string `yaml:"without_event_type" choices:"detect,ignore,reject"`
	// StateTable keeps checkpoints, leases and parked events. Any number of tables and configs may share one. It must not be
	// a global table. The default is "relay_state".
	StateTable string `yaml:"state_table"`
	// PollInterval is the pause between reads of an idle shard, from "10ms" to "1m". After a record it is a quarter of that,
	// and with a backlog there is none. Shards are listed every ten intervals, and at once when one ends. The default is 1s.
	PollInterval time.Duration `yaml:"poll_interval"`
	// Timeout is how long one call to the table or the stream may take. The default is 15s.
	Timeout time.Duration `yaml:"timeout"`
	// Scan is "on" or "off": whether `capture: changes` begins with the table's items. The default is "on".
	Scan string `yaml:"scan" choices:"on,off"`
	// ScanSegments is the number of parts of the table that are scanned at once, at most 256. The default is 4.
	ScanSegments int `yaml:"scan_segments"`
	// ScanRate is the most bytes a second that a scan reads, of items as JSON. 4 MiB takes up to about 1,000 read units. The
	// default is 4MiB.
	ScanRate int `yaml:"scan_rate" unit:"bytes"`
}

// Config configures the source "dynamodb-streams".
type Config struct {
	TableConfig `yaml:",inline"`
	// EmptyPages is how many empty pages in a row are read without a pause before an open shard counts as caught up, since
	// more records may follow an empty one. A value below 10 counts as 10. The default is 100.
	EmptyPages int `yaml:"empty_pages"`
}

// KinesisConfig configures the source "dynamodb-kinesis".
type KinesisConfig struct {
	TableConfig `yaml:",inline"`
	// Stream is the Kinesis stream's name or ARN. The default is the one that the table feeds.
	Stream string `yaml:"stream"`
	// ReorderWindow is how long a change waits for older ones, at most "1h". The default is 5s.
	ReorderWindow time.Duration `yaml:"reorder_window"`
}

var (
	tableName  = regexp.MustCompile(`^[\w.-]{3,255}$`)
	streamName = regexp.MustCompile(`^(arn:[\w-]+:kinesis:[\w-]+:\d+:stream/)?[\w.-]{1,128}$`)
)

// leastEmptyPages is twice the runs of about five empty pages that users of AWS report. If every drain
// stopped inside such a run, the records behind it would age out of the stream, and no gap would show that.
const leastEmptyPages = 10

// New returns a source that reads DynamoDB Streams. It does not connect.
func New(config Config) (relay.Source, error) {
	s, err := config.source("dynamodb-streams")
	if err != nil {
		return nil, err
	}
	s.reading.EmptyPages = max(cmp.Or(config.EmptyPages, 100), leastEmptyPages)
	s.stream = shards.New(s.reading)
	return s, nil
}

// NewKinesis returns a source that reads the table's Kinesis stream. It does not connect.
func NewKinesis(config KinesisConfig) (relay.Source, error) {
	s, err := config.source("dynamodb-kinesis")
	if config.Stream != "" && !streamName.MatchString(config.Stream) {
		err = errors.Join(err, &relay.ConfigError{Key: "stream", Problem: "not a Kinesis stream; give its name or its ARN"})
	}
	if config.ReorderWindow < 0 || config.ReorderWindow > time.Hour {
		err = errors.Join(err, &relay.ConfigError{Key: "reorder_window", Problem: "too long; use at most 1h"})
	}
	if err != nil {
		return nil, err
	}
	s.table.ViaKinesis = true
	s.table.KinesisStream = config.Stream
	s.reading.Window = cmp.Or(config.ReorderWindow, 5*time.Second)
	s.stream = shards.New(s.reading)
	return s, nil
}

// source leaves the stream for the caller to make, once that has added its own keys.
func (c TableConfig) source(kind string) (*source, error) {
	mode := cmp.Or(capture.Mode(c.Capture), capture.Attribute)
	c.StateTable = cmp.Or(c.StateTable, "relay_state")
	_, endpointErr := awsx.CheckURL("endpoint", c.Endpoint)
	_, streamErr := awsx.CheckURL("stream_endpoint", c.StreamEndpoint)
	if err := errors.Join(c.check(mode), endpointErr, streamErr, awsx.CheckRole("role_arn", c.RoleARN)); err != nil {
		return nil, err
	}
	access := awsx.Options{Region: c.Region, RoleARN: c.RoleARN}
	if c.Endpoint != "" {
		access.FallbackRegion = "us-east-1"
	}
	table := &service.Table{
		Name: c.Table, Mode: mode, AWS: access, Timeout: cmp.Or(c.Timeout, 15*time.Second),
		Endpoint: c.Endpoint, StreamEndpoint: cmp.Or(c.StreamEndpoint, c.Endpoint),
	}
	reading := shards.Config{
		Kind: kind, Connect: table.Connect, Interval: cmp.Or(c.PollInterval, time.Second), ScanRate: cmp.Or(c.ScanRate, 4<<20),
		Capture: capture.Capture{Mode: mode, Table: c.Table, Attribute: cmp.Or(c.Attribute, "outbox"), Untyped: capture.Untyped(c.WithoutEventType)},
	}
	if mode == capture.Changes && c.Scan != "off" {
		reading.Segments = cmp.Or(c.ScanSegments, 4)
	}
	state := dynamostore.Table{Name: c.StateTable, Owner: c.Table, Endpoint: c.Endpoint, AWS: access}
	return &source{reading: reading, table: table, state: state}, nil
}

func (c TableConfig) check(mode capture.Mode) error {
	const nameRule = "give a table's name, not its ARN: 3 to 255 letters, digits, _ . and -"
	var problems []error
	refuse := func(key, problem string) { problems = append(problems, &relay.ConfigError{Key: key, Problem: problem}) }
	if c.Table == "" {
		refuse("table", "required; give the name of the DynamoDB table")
	} else if !tableName.MatchString(c.Table) {
		refuse("table", "not usable; "+nameRule)
	}
	if !tableName.MatchString(c.StateTable) {
		refuse("state_table", "not usable; "+nameRule)
	} else if c.StateTable == c.Table {
		refuse("state_table", "the same as table; relay's state needs a table of its own")
	}
	known := mode == capture.Attribute || mode == capture.Outbox || mode == capture.Changes
	if !known {
		refuse("capture", fmt.Sprintf("DynamoDB cannot capture %q; use attribute, outbox or changes", c.Capture))
	}
	if known && c.Attribute != "" && mode != capture.Attribute {
		refuse("attribute", "only for capture: attribute; remove it")
	}
	switch capture.Untyped(c.WithoutEventType) {
	case "":
	case capture.Detect, capture.Ignore, capture.Reject:
		if known && mode != capture.Outbox {
			refuse("without_event_type", "only for capture: outbox; remove it")
		}
	default:
		refuse("without_event_type", fmt.Sprintf("unknown value %q; use detect, ignore or reject", c.WithoutEventType))
	}
	if c.Scan != "" && c.Scan != "on" && c.Scan != "off" {
		refuse("scan", fmt.Sprintf("unknown value %q; use on or off", c.Scan))
	}
	if known && mode != capture.Changes && (c.Scan == "on" || c.ScanSegments != 0 || c.ScanRate != 0) {
		refuse("capture", "only capture: changes scans the table; set that, or remove scan, scan_segments and scan_rate")
	}
	if c.ScanSegments > shards.MostSegments {
		refuse("scan_segments", fmt.Sprintf("too many; use at most %d", shards.MostSegments))
	}
	if c.PollInterval != 0 && (c.PollInterval < 10*time.Millisecond || c.PollInterval > time.Minute) {
		refuse("poll_interval", "out of range; use 10ms to 1m")
	}
	return errors.Join(problems...)
}
