package fakesqs

import (
	"regexp"
)

var (
	entryID       = regexp.MustCompile(`^[A-Za-z0-9_-]{1,80}$`)
	messageID     = regexp.MustCompile(`^[!-~]{1,128}$`)
	attributeName = regexp.MustCompile(`^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$`)
	reservedName  = regexp.MustCompile(`(?i)^(aws|amazon)\.`)
	illegalChar   = regexp.MustCompile(`[^\t\n\r\x{20}-\x{D7FF}\x{E000}-\x{FFFD}\x{10000}-\x{10FFFF}]`)
)

// checkBatch returns the code with which AWS refuses a whole request, or "".
func checkBatch(entries []Entry) string {
	size, ids := 0, map[string]bool{}
	for _, entry := range entries {
		if !entryID.MatchString(entry.ID) {
			return "InvalidBatchEntryId"
		}
		size, ids[entry.ID] = size+entry.size(), true
	}
	switch {
	case len(entries) == 0:
		return "EmptyBatchRequest"
	case len(entries) > 10:
		return "TooManyEntriesInBatchRequest"
	case len(ids) < len(entries):
		return "BatchEntryIdsNotDistinct"
	case size > maxRequestSize:
		return "BatchRequestTooLong"
	}
	return ""
}

func (e Entry) size() int {
	size := len(e.Body)
	for name, attribute := range e.Attributes {
		size += len(name) + len(attribute.DataType) + len(attribute.StringValue)
	}
	return size
}

// check returns the code with which AWS refuses one entry, or "".
func (e Entry) check(fifo bool, maxSize int) string {
	const invalid = "InvalidParameterValue"
	for name, attribute := range e.Attributes {
		if len(name) > 256 || !attributeName.MatchString(name) || reservedName.MatchString(name) ||
			attribute.DataType != "String" || attribute.StringValue == "" || illegalChar.MatchString(attribute.StringValue) {
			return invalid
		}
	}
	switch {
	case illegalChar.MatchString(e.Body):
		return "InvalidMessageContents"
	case fifo && (e.Group == "" || e.Dedupe == ""):
		return "MissingParameter"
	case fifo && (!messageID.MatchString(e.Group) || !messageID.MatchString(e.Dedupe)), !fifo && e.Dedupe != "":
		return invalid
	case e.Body == "", len(e.Attributes) > 10, e.size() > maxSize:
		return invalid
	}
	return ""
}
