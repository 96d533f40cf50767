package awssink

import (
	"errors"
	"slices"
	"strconv"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
)

var errUnmentioned = errors.New("the reply did not mention this message")

// PositionalError reads one result from Kinesis or EventBridge, which list results in the order of the request.
// An entry was stored only if it has an id. The outcome is for a code that is not common to all services.
func PositionalError(id, code, message *string, otherwise relay.Outcome) error {
	if aws.ToString(code) != "" {
		return awsx.EntryError(*code, aws.ToString(message), otherwise)
	}
	if aws.ToString(id) == "" {
		return errUnmentioned
	}
	return nil
}

// EntryErrors collects the results from SQS or SNS, which name each entry by its EntryID.
type EntryErrors []error

// EntryID names the entry at an index of its request.
func EntryID(index int) *string { return new(strconv.Itoa(index)) }

// NewEntryErrors begins with every entry failed, so that one that the reply leaves out is sent again.
func NewEntryErrors(entries int) EntryErrors { return slices.Repeat([]error{errUnmentioned}, entries) }

// Set records an entry's error, which is nil if the entry was stored. It ignores an id that the request did not have.
func (e EntryErrors) Set(id *string, err error) {
	if index, parseErr := strconv.Atoi(aws.ToString(id)); parseErr == nil && index >= 0 && index < len(e) {
		e[index] = err
	}
}

// Refusal is the error of an entry that SQS or SNS lists as failed.
func Refusal(code, message *string, senderFault bool, blamesEntry func(error) bool) error {
	outcome := relay.Retry
	if senderFault {
		outcome = relay.Misconfigured
	}
	err := awsx.EntryError(aws.ToString(code), aws.ToString(message), outcome)
	if senderFault && blamesEntry(err) {
		return relay.Rejected.Wrap(err)
	}
	return err
}
