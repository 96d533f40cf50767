package awsx

import (
	"context"
	"errors"
	"strings"

	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
)

// secretMarkers are where an error begins to quote a credential. The SDK quotes all that a
// credential_process printed, and AWS the signed headers, of which the session's token is one.
var secretMarkers = []string{"parse failed of process output", "The Canonical String for this request"}

// trimmedError is an error with only a part of its text.
type trimmedError struct {
	text  string
	cause error
}

func (e *trimmedError) Error() string { return e.text }
func (e *trimmedError) Unwrap() error { return e.cause }

func withoutSecrets(err error) error {
	if err == nil {
		return nil
	}
	for _, marker := range secretMarkers {
		if before, _, found := strings.Cut(err.Error(), marker); found {
			err = &trimmedError{before + marker + " [not shown]", err}
		}
	}
	return err
}

// withoutEmptyReply drops the status 0 and the blank request id that the SDK reports when nothing answered.
func withoutEmptyReply(err error) error {
	if unsent, ok := errors.AsType[*smithyhttp.RequestSendError](err); ok {
		if reply, ok := errors.AsType[*awshttp.ResponseError](err); ok && reply.HTTPStatusCode() == 0 {
			return &trimmedError{strings.Replace(err.Error(), reply.Error(), unsent.Err.Error(), 1), err}
		}
	}
	return err
}

// trimErrors applies withoutSecrets and withoutEmptyReply to a whole call, with any renewal of credentials.
func trimErrors(stack *middleware.Stack) error {
	return stack.Initialize.Add(middleware.InitializeMiddlewareFunc("TrimErrors",
		func(
			ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler,
		) (middleware.InitializeOutput, middleware.Metadata, error) {
			out, metadata, err := next.HandleInitialize(ctx, in)
			return out, metadata, withoutSecrets(withoutEmptyReply(err))
		}), middleware.Before)
}
