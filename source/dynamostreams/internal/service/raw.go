package service

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/relay/relay/source/dynamostreams/internal/capture"
)

// largestReply is far above a megabyte of items in their longest spelling.
const largestReply = 64 << 20

// rawReply takes a successful reply's body before the SDK decodes it. The SDK's
// types cost an allocation for every value, and lose the text that a stub needs.
type rawReply struct{ body capture.JSON }

func (*rawReply) ID() string { return "relay:rawReply" }

func (r *rawReply) install(stack *middleware.Stack) error {
	return stack.Deserialize.Insert(r, "OperationDeserializer", middleware.After)
}

func (r *rawReply) HandleDeserialize(ctx context.Context, in middleware.DeserializeInput, next middleware.DeserializeHandler) (
	middleware.DeserializeOutput, middleware.Metadata, error,
) {
	out, metadata, err := next.HandleDeserialize(ctx, in)
	response, isHTTP := out.RawResponse.(*smithyhttp.Response)
	if err != nil || !isHTTP || response.StatusCode != http.StatusOK {
		return out, metadata, err
	}
	body := bytes.NewBuffer(make([]byte, 0, min(max(response.ContentLength, 0), largestReply)+bytes.MinRead))
	_, err = body.ReadFrom(io.LimitReader(response.Body, largestReply))
	// Closing checks the checksum.
	if err = cmp.Or(err, response.Body.Close()); err == nil {
		r.body, err = capture.Check(body.Bytes())
	}
	if err != nil {
		return out, metadata, fmt.Errorf("cannot read the reply: %w", err)
	}
	response.Body = io.NopCloser(strings.NewReader("{}"))
	response.ContentLength = 2
	return out, metadata, nil
}
