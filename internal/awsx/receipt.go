package awsx

import (
	"slices"
	"strconv"

	"github.com/relay/relay"
)

// Receipt is the reply to a batch from SQS or SNS, which name each entry by its EntryID.
type Receipt struct {
	Stored  []string
	Refused []Refusal
}

// Refusal is an entry that was not stored.
type Refusal struct {
	ID, Code, Message string
	SenderFault       bool
}

// EntryID names the entry at an index of its request.
func EntryID(index int) string { return strconv.Itoa(index) }

// Errors is what Batcher.Send returns for a request of so many entries.
func (r Receipt) Errors(entries int, blamesAnEntry func(code, message string) bool) []error {
	each := make([]error, entries)
	for i := range each {
		id := EntryID(i)
		if at := slices.IndexFunc(r.Refused, func(refusal Refusal) bool { return refusal.ID == id }); at >= 0 {
			each[i] = r.Refused[at].explain(blamesAnEntry)
		} else if !slices.Contains(r.Stored, id) {
			each[i] = ErrUnmentioned
		}
	}
	return each
}

func (r Refusal) explain(blamesAnEntry func(code, message string) bool) error {
	outcome := relay.Retry
	if r.SenderFault && blamesAnEntry(r.Code, r.Message) {
		return relay.Rejected.Wrap(EntryError(r.Code, r.Message, relay.Rejected))
	} else if r.SenderFault {
		outcome = relay.Misconfigured
	}
	return EntryError(r.Code, r.Message, outcome)
}
