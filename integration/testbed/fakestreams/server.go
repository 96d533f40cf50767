package fakestreams

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	shardsPerPage, recordsPerPage, bytesPerPage = 100, 1000, 1 << 20
	kinesisARN                                  = "arn:aws:kinesis:us-east-1:123456789012:stream/" + Table
	streamARN                                   = "arn:aws:dynamodb:us-east-1:123456789012:table/" + Table + "/stream/"
	notFound                                    = "ResourceNotFoundException"
)

// request has the members of every call. Their names match without regard to case.
type request struct {
	TableName, StreamARN, StreamName, ShardID, ShardIteratorType, ShardIterator string
	SequenceNumber, StartingSequenceNumber, ExclusiveStartShardID, NextToken    string
	Timestamp                                                                   float64
	Limit                                                                       int
}

func (s *Stream) serve(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body) // A broken request fails to parse.
	var call request
	if json.Unmarshal(body, &call) == nil && call.TableName != "" && call.TableName != Table {
		others, _ := url.Parse(s.options.Others)
		r.Body = io.NopCloser(bytes.NewReader(body))
		proxy := httputil.NewSingleHostReverseProxy(others)
		proxy.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
		proxy.ServeHTTP(w, r)
		return
	}
	_, operation, _ := strings.Cut(r.Header.Get("X-Amz-Target"), ".")
	time.Sleep(s.options.Delay)
	reply, code := s.answer(operation, call)
	w.Header().Set("Date", s.Now().UTC().Format(http.TimeFormat))
	w.Header().Set("Content-Type", r.Header.Get("Content-Type"))
	status := http.StatusOK
	if code != "" {
		reply, status = fmt.Appendf(nil, `{"__type":"com.amazonaws.dynamodb.v20120810#%s","message":"on cue"}`, code), http.StatusBadRequest
	}
	if code == "InternalServerError" {
		status = http.StatusInternalServerError
	}
	w.Header().Set("Content-Length", strconv.Itoa(len(reply)))
	w.WriteHeader(status)
	_, _ = w.Write(reply) // The client may have given up.
}

func (s *Stream) answer(operation string, call request) (reply []byte, code string) {
	unlock := s.lock()
	s.calls[operation]++
	intercept := s.intercept
	unlock()
	if intercept != nil {
		reading, _, _ := strings.Cut(call.ShardIterator, " ")
		if code = intercept(operation, cmp.Or(call.ShardID, reading, call.ExclusiveStartShardID, call.NextToken)); code != "" {
			return nil, code
		}
	}
	defer s.lock()()
	switch operation {
	case "DescribeTable":
		return fmt.Appendf(nil, `{"Table":{"TableName":%q,"TableStatus":"ACTIVE","LatestStreamArn":"%s%d",`+
			`"StreamSpecification":{"StreamEnabled":%t,"StreamViewType":"NEW_AND_OLD_IMAGES"}}}`, Table, streamARN, s.life, !s.off), ""
	case "DescribeKinesisStreamingDestination":
		return fmt.Appendf(nil, `{"KinesisDataStreamDestinations":[{"StreamArn":%q,"DestinationStatus":%q,"ApproximateCreationDateTimePrecision":"MICROSECOND"}]}`,
			kinesisARN, map[bool]string{false: "ACTIVE", true: "DISABLED"}[s.off]), ""
	case "EnableKinesisStreamingDestination":
		s.off = false
		return []byte("{}"), ""
	case "DescribeStreamSummary":
		return fmt.Appendf(nil, `{"StreamDescriptionSummary":{"StreamARN":%q,"RetentionPeriodHours":%.0f,"StreamCreationTimestamp":%d}}`, kinesisARN, s.retention.Hours(), s.life), ""
	case "DescribeStream":
		life, _ := strconv.Atoi(strings.TrimPrefix(call.StreamARN, streamARN))
		return fmt.Appendf(nil, `{"StreamDescription":{%s}}`, s.list(life, call.ExclusiveStartShardID, "LastEvaluatedShardId")), ""
	case "ListShards":
		if (call.NextToken == "") == (call.StreamName == "") {
			return nil, "InvalidArgumentException"
		}
		return fmt.Appendf(nil, `{%s}`, s.list(s.life, call.NextToken, "NextToken")), ""
	case "GetShardIterator":
		return s.iterator(call)
	case "GetRecords":
		return s.records(call)
	}
	return nil, "UnknownOperationException"
}

func (s *Stream) aged(since time.Time) bool {
	return since.Before(s.trimmed) || s.now().Sub(since) > s.retention
}

func (s *Stream) exists(candidate *shard) bool {
	return candidate != nil && (candidate.closed.IsZero() || !s.aged(candidate.closed))
}

func (s *Stream) list(life int, after, tokenName string) string {
	var page []string
	token := ""
	for _, listed := range s.shards {
		if listed.life != life || listed.id <= after || !s.exists(listed) {
			continue
		}
		if listed.hidden > 0 {
			listed.hidden--
			continue
		}
		text := fmt.Sprintf(`{"ShardId":%q,`, listed.id)
		for i, parent := range listed.parents {
			text += fmt.Sprintf(`"%sParentShardId":%q,`, []string{"", "Adjacent"}[i], parent)
		}
		if text += `"SequenceNumberRange":{"StartingSequenceNumber":"100000000000000000000"`; !listed.closed.IsZero() {
			text += fmt.Sprintf(`,"EndingSequenceNumber":"%s"`, s.sequence)
		}
		if page = append(page, text+"}}"); len(page) == shardsPerPage {
			token = fmt.Sprintf(`,%q:%q`, tokenName, listed.id)
			break
		}
	}
	return `"Shards":[` + strings.Join(page, ",") + "]" + token
}

// horizon is the index of the oldest entry that has not been trimmed.
func (s *Stream) horizon(of *shard) int {
	return firstWhere(of, func(e entry) bool { return !s.aged(e.arrived) })
}

func firstWhere(of *shard, holds func(entry) bool) int {
	if index := slices.IndexFunc(of.entries, holds); index >= 0 {
		return index
	}
	return len(of.entries)
}

func (s *Stream) token(of *shard, index int) string {
	return fmt.Sprintf(`"%s %d %d"`, of.id, index, s.now().Unix())
}

func (s *Stream) iterator(call request) ([]byte, string) {
	of := s.byID[call.ShardID]
	if !s.exists(of) {
		return nil, notFound
	}
	index := s.horizon(of)
	switch call.ShardIteratorType {
	case "TRIM_HORIZON":
	case "AT_TIMESTAMP":
		index = max(index, firstWhere(of, func(e entry) bool { return e.arrived.Unix() >= int64(call.Timestamp) }))
	case "AFTER_SEQUENCE_NUMBER":
		at := firstWhere(of, func(e entry) bool { return e.sequence == call.SequenceNumber+call.StartingSequenceNumber })
		if at == len(of.entries) {
			return nil, "ValidationException"
		}
		if at < index && !s.options.Kinesis { // Kinesis skips ahead without a word.
			return nil, "TrimmedDataAccessException"
		}
		index = max(index, at+1)
	default:
		return nil, "ValidationException"
	}
	return fmt.Appendf(nil, `{"ShardIterator":%s}`, s.token(of, index)), ""
}

func (s *Stream) records(call request) ([]byte, string) {
	var id string
	var index int
	var issued int64
	_, err := fmt.Sscan(call.ShardIterator, &id, &index, &issued)
	of, lifetime := s.byID[id], map[bool]time.Duration{false: 15 * time.Minute, true: 5 * time.Minute}[s.options.Kinesis]
	switch {
	case err != nil, call.Limit < 1, call.Limit > recordsPerPage:
		return nil, "ValidationException"
	case s.now().Sub(time.Unix(issued, 0)) > lifetime:
		return nil, "ExpiredIteratorException"
	case !s.exists(of):
		return nil, notFound
	case index < s.horizon(of) && !s.options.Kinesis:
		return nil, "TrimmedDataAccessException"
	}
	index = max(index, s.horizon(of))
	count, size := 0, 0
	for _, next := range of.entries[index:] {
		if next.body == "" || count == call.Limit || size > 0 && size+len(next.body) > bytesPerPage {
			break
		}
		count, size = count+1, size+len(next.body)
	}
	reply := append(make([]byte, 0, size+200*count+200), `{"Records":[`...)
	for _, next := range of.entries[index:][:count] {
		reply = append(s.appendRecord(reply, next), ',')
	}
	reply = append(bytes.TrimSuffix(reply, []byte(",")), ']')
	index = min(index+max(count, 1), len(of.entries))
	if s.options.Kinesis {
		var behind int64
		if index < len(of.entries) {
			behind = 1 + s.now().Sub(of.entries[index].arrived).Milliseconds()
		}
		reply = fmt.Appendf(reply, `,"MillisBehindLatest":%d`, behind)
	}
	// The reply that ends a shard may still have records.
	if index < len(of.entries) || of.closed.IsZero() {
		reply = fmt.Appendf(reply, `,"NextShardIterator":%s`, s.token(of, index))
	}
	return append(reply, '}'), ""
}

func (s *Stream) appendRecord(reply []byte, e entry) []byte {
	if s.options.Kinesis {
		return fmt.Appendf(reply, `{"SequenceNumber":%q,"PartitionKey":"key","ApproximateArrivalTimestamp":%.3f,"Data":%q}`,
			e.sequence, float64(e.arrived.UnixMilli())/1000, base64.StdEncoding.EncodeToString([]byte(e.body)))
	}
	name := "INSERT"
	if strings.Contains(e.body, `"OldImage"`) {
		name = "MODIFY"
	}
	return fmt.Appendf(reply, `{"eventID":"%s","eventName":"%s","dynamodb":{"ApproximateCreationDateTime":%d,"SequenceNumber":"%[1]s",%[4]s}}`,
		e.sequence, name, e.arrived.Unix(), e.body)
}
