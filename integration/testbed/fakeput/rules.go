package fakeput

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// putEvents accepts and drops an event for a bus that does not exist, as AWS does.
func (s *Service) putEvents(entries []Entry, behaviour Behaviour) (reply, Fault) {
	size := 0
	for _, entry := range entries {
		if size += len(entry.Source) + len(entry.DetailType) + len(entry.Detail); entry.Time != 0 {
			size += 14
		}
	}
	if len(entries) == 0 || len(entries) > 10 || size >= 1<<20 {
		return reply{}, refusal("ValidationException")
	}
	keeps := func(entry Entry) bool { return !behaviour.Deleted && isName(entry.EventBusName) }
	return reply{Entries: s.store(entries, behaviour, checkEvent, keeps)}, Fault{}
}

func checkEvent(entry Entry) string {
	var detail map[string]json.RawMessage
	switch {
	case entry.Source == "" || strings.TrimSpace(entry.DetailType) == "" || utf8.RuneCountInString(entry.DetailType) > 128:
		return "InvalidArgument"
	case strings.HasPrefix(entry.Source, "aws."):
		return "NotAuthorizedForSourceException"
	case json.Unmarshal([]byte(entry.Detail), &detail) != nil || detail == nil:
		return "MalformedDetail"
	}
	return ""
}

func (s *Service) putRecords(entries []Entry, behaviour Behaviour) (reply, Fault) {
	size := 0
	for _, entry := range entries {
		own := len(entry.PartitionKey) + len(entry.Data)
		if size += own; entry.Data == nil || entry.PartitionKey == "" || utf8.RuneCountInString(entry.PartitionKey) > 256 || own > cmp.Or(behaviour.MaxRecordKiB, 1024)<<10 {
			return reply{}, refusal("ValidationException")
		}
	}
	if len(entries) == 0 || len(entries) > 500 || size > 10<<20 {
		return reply{}, refusal("InvalidArgumentException")
	}
	return reply{Records: s.store(entries, behaviour, func(Entry) string { return "" }, func(Entry) bool { return true })}, Fault{}
}

// store takes a request's entries last first, since neither service promises an order within one.
func (s *Service) store(entries []Entry, behaviour Behaviour, check func(Entry) string, keeps func(Entry) bool) (results []result) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for _, entry := range slices.Backward(entries) {
		code := check(entry)
		if code == "" && behaviour.OnEntry != nil {
			code = behaviour.OnEntry(entry)
		}
		switch code {
		case Omit:
		case Blank:
			results = append(results, result{})
		case "":
			if keeps(entry) {
				s.stored = append(s.stored, entry)
			}
			id := strconv.Itoa(len(s.stored))
			results = append(results, result{EventID: id, SequenceNumber: id})
		default:
			results = append(results, result{ErrorCode: code})
		}
	}
	slices.Reverse(results)
	return results
}
