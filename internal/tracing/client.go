package tracing

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"
)

const longestReply = 64 << 10

// client sends OTLP over HTTP or gRPC with net/http alone. One unary gRPC call needs only a five-byte prefix and a trailer.
type client struct {
	settings settings
	http     *http.Client
}

func newClient(s settings) *client {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: s.tls, Protocols: new(http.Protocols)}
	transport.Protocols.SetHTTP1(!s.grpc)
	transport.Protocols.SetHTTP2(true)
	transport.Protocols.SetUnencryptedHTTP2(s.grpc)
	// A connection that has gone silent would otherwise be used for ever.
	transport.HTTP2 = &http.HTTP2Config{SendPingTimeout: s.timeout * 30}
	// A redirect would take the headers, and so the credentials, elsewhere.
	noRedirect := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &client{settings: s, http: &http.Client{Transport: transport, Timeout: s.timeout, CheckRedirect: noRedirect}}
}

// send makes one attempt. A collector may take the request and still reject some of its spans.
func (c *client) send(ctx context.Context, spans []*tracepb.ResourceSpans) (rejected int, _ error) {
	request, err := c.request(ctx, spans)
	if err != nil {
		return 0, err
	}
	reply, err := c.http.Do(request)
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		return 0, withURL.Err // The URL may hold a token.
	}
	if err != nil {
		return 0, err
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(io.LimitReader(reply.Body, longestReply))
	if err != nil {
		return 0, err
	}
	if reply.StatusCode/100 != 2 {
		return 0, fmt.Errorf("the collector answered HTTP %d", reply.StatusCode)
	}
	if !c.settings.grpc {
		return rejectedSpans(body), nil
	}
	if status := cmp.Or(reply.Trailer.Get("Grpc-Status"), reply.Header.Get("Grpc-Status")); status != "0" {
		return 0, fmt.Errorf("the collector answered gRPC status %.8q", status)
	}
	return rejectedSpans(grpcMessage(body)), nil
}

func (c *client) request(ctx context.Context, spans []*tracepb.ResourceSpans) (*http.Request, error) {
	// TracesData has the same encoding as ExportTraceServiceRequest, whose package imports gRPC.
	body, err := proto.Marshal(&tracepb.TracesData{ResourceSpans: spans})
	if err != nil {
		return nil, err
	}
	if c.settings.gzip {
		body = compress(body)
	}
	headers := c.settings.headers.Clone()
	headers.Set("Content-Type", "application/x-protobuf")
	encodingHeader := "Content-Encoding"
	if c.settings.grpc {
		body = grpcFrame(body, c.settings.gzip)
		headers.Set("Content-Type", "application/grpc")
		headers.Set("Te", "trailers")
		encodingHeader = "Grpc-Encoding"
	}
	if c.settings.gzip {
		headers.Set(encodingHeader, "gzip")
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.settings.url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header = headers
	return request, nil
}

func compress(body []byte) []byte {
	var compressed bytes.Buffer
	writer := gzip.NewWriter(&compressed)
	_, _ = writer.Write(body) // Writing to a Buffer cannot fail.
	_ = writer.Close()
	return compressed.Bytes()
}

// grpcFrame puts gRPC's prefix before a message: a flag for compression, and the length.
func grpcFrame(message []byte, compressed bool) []byte {
	prefix := []byte{0}
	if compressed {
		prefix[0] = 1
	}
	return append(binary.BigEndian.AppendUint32(prefix, uint32(len(message))), message...)
}
