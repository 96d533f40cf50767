package tracing

import (
	"bytes"
	"compress/gzip"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
)

// grpcMessage returns the message of a unary gRPC reply, or nothing if it cannot be read.
func grpcMessage(body []byte) []byte {
	const header = 5 // A flag for compression, and the length.
	if len(body) < header {
		return nil
	}
	if body[0] == 0 {
		return body[header:]
	}
	reader, err := gzip.NewReader(bytes.NewReader(body[header:]))
	if err != nil {
		return nil
	}
	message, _ := io.ReadAll(io.LimitReader(reader, longestReply)) // A message that is cut short reports no rejection.
	return message
}

// rejectedSpans reads partial_success.rejected_spans of an ExportTraceServiceResponse, whose generated package imports gRPC.
func rejectedSpans(message []byte) int {
	partialSuccess, _ := protowire.ConsumeBytes(fieldOne(message, protowire.BytesType))
	count, _ := protowire.ConsumeVarint(fieldOne(partialSuccess, protowire.VarintType))
	return max(0, int(count))
}

// fieldOne returns the message from the value of its field number 1 on, or nothing if it has no such field.
func fieldOne(message []byte, kind protowire.Type) []byte {
	for {
		number, found, tagLength := protowire.ConsumeTag(message)
		if tagLength < 0 {
			return nil
		}
		message = message[tagLength:]
		if number == 1 && found == kind {
			return message
		}
		valueLength := protowire.ConsumeFieldValue(number, found, message)
		if valueLength < 0 {
			return nil
		}
		message = message[valueLength:]
	}
}
