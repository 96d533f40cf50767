package tracing_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	collectorpb "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	grpccodes "google.golang.org/grpc/codes"
	_ "google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/tracing"
)

const (
	traceID, writerSpan = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
	secret              = "Bearer hunter2"
)

// receiver serves OTLP with the protocol's own generated code, and wants the secret.
type receiver struct {
	collectorpb.UnimplementedTraceServiceServer
	mutex    sync.Mutex
	resource string
	spans    map[string]*tracepb.Span // by event id
	// partial, if set, is in every reply.
	partial *collectorpb.ExportTracePartialSuccess
}

func attributeOf(span *tracepb.Span, key string) string {
	for _, each := range span.GetAttributes() {
		if each.GetKey() == key {
			return each.GetValue().GetStringValue()
		}
	}
	return ""
}

func (r *receiver) Export(ctx context.Context, request *collectorpb.ExportTraceServiceRequest) (*collectorpb.ExportTraceServiceResponse, error) {
	if got := metadata.ValueFromIncomingContext(ctx, "authorization"); len(got) != 1 || got[0] != secret {
		return nil, status.Error(grpccodes.Unauthenticated, "who?")
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, ofResource := range request.GetResourceSpans() {
		r.resource = ofResource.GetResource().String()
		for _, span := range ofResource.GetScopeSpans()[0].GetSpans() {
			r.spans[attributeOf(span, "messaging.message.id")] = span
		}
	}
	return &collectorpb.ExportTraceServiceResponse{PartialSuccess: r.partial}, nil
}

func (r *receiver) ServeHTTP(reply http.ResponseWriter, request *http.Request) {
	body, err := io.Reader(request.Body), error(nil)
	if request.Header.Get("Content-Encoding") == "gzip" {
		body, err = gzip.NewReader(body)
	}
	var export collectorpb.ExportTraceServiceRequest
	if err == nil {
		content, _ := io.ReadAll(body)
		err = proto.Unmarshal(content, &export)
	}
	if err == nil {
		_, err = r.Export(metadata.NewIncomingContext(request.Context(), metadata.Pairs("authorization", request.Header.Get("Authorization"))), &export)
	}
	if err != nil || request.URL.Path != "/v1/traces" || request.Header.Get("Content-Type") != "application/x-protobuf" {
		clear(r.spans)
		reply.WriteHeader(http.StatusBadRequest)
	}
	answer, _ := proto.Marshal(&collectorpb.ExportTraceServiceResponse{PartialSuccess: r.partial})
	_, _ = reply.Write(answer)
}

// setVariables takes lines like "SDK_DISABLED=true", with "~" for "EXPORTER_OTLP_", and clears the others.
func setVariables(t *testing.T, lines ...string) {
	for _, line := range os.Environ() {
		if name, _, _ := strings.Cut(line, "="); strings.HasPrefix(name, "OTEL_") {
			t.Setenv(name, "")
		}
	}
	for _, line := range lines {
		name, value, _ := strings.Cut(line, "=")
		t.Setenv("OTEL_"+strings.Replace(name, "~", "EXPORTER_OTLP_", 1), value)
	}
}

// listen returns the variables that lead to the receiver.
func (r *receiver) listen(t *testing.T, transport string) []string {
	if transport == "http" {
		server := httptest.NewServer(r)
		t.Cleanup(server.Close)
		return []string{"~ENDPOINT=" + server.URL + "/"}
	}
	service := grpc.NewServer()
	collectorpb.RegisterTraceServiceServer(service, r)
	if transport == "grpc" {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		go func() { _ = service.Serve(listener) }()
		t.Cleanup(service.Stop)
		return []string{"~PROTOCOL=grpc", "~INSECURE=true", "~ENDPOINT=" + listener.Addr().String()}
	}
	server, variables := httptest.NewUnstartedServer(r), []string{}
	if transport == "grpc with TLS" {
		server.Config.Handler, server.EnableHTTP2, variables = service, true, []string{"~TRACES_PROTOCOL=grpc"}
	}
	server.StartTLS()
	t.Cleanup(server.Close)
	authority := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(authority, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600); err != nil {
		t.Fatal(err)
	}
	return append(variables, "~CERTIFICATE="+authority, "~TRACES_ENDPOINT="+server.URL+"/v1/traces")
}

func start(t *testing.T, variables ...string) (*tracing.Tracer, *bytes.Buffer) {
	setVariables(t, variables...)
	var log bytes.Buffer
	tracer, err := tracing.FromEnvironment(slog.New(slog.NewTextHandler(&log, nil)), prometheus.NewRegistry())
	if err != nil || tracer == nil {
		t.Fatal("tracing is off: ", err)
	}
	return tracer, &log
}

func sampleCall() tracing.Call {
	traced := func(id, flags string) *relay.Event {
		return &relay.Event{ID: id, Type: "Booked", AggregateID: "\xff" + strings.Repeat("é", 1000), Headers: []relay.Header{
			{Name: "traceparent", Value: "00-" + traceID + "-" + writerSpan + "-" + flags}, {Name: "Tracestate", Value: "vendor=1"},
		}}
	}
	accepted := relay.Result{Outcome: relay.Accepted}
	return tracing.Call{
		Route: "app/events", Began: time.Now().Add(-time.Second),
		Events:  []*relay.Event{traced("sampled", "01"), traced("unsampled", "00"), traced("failed", "01"), traced("malformed", "zz"), {ID: "untraced"}},
		Results: []relay.Result{accepted, accepted, {Outcome: relay.Throttled, Err: errors.New("slow down")}, accepted, accepted},
	}
}

func TestSpansReachAReceiver(t *testing.T) {
	for _, transport := range []string{"http", "http with TLS", "grpc", "grpc with TLS"} {
		for _, compression := range []string{"none", "gzip"} {
			t.Run(transport+" "+compression, func(t *testing.T) {
				r, call := &receiver{spans: map[string]*tracepb.Span{}}, sampleCall()
				tracer, log := start(t, append(r.listen(t, transport), "~COMPRESSION="+compression, "~HEADERS=x=1, Authorization=Bearer%20hunter2", "SERVICE_NAME=courier")...)
				tracer.Record(call)
				if err := tracer.Flush(t.Context()); err != nil {
					t.Fatal(err)
				}
				tracer.Close()
				if len(r.spans) != 4 || r.spans["unsampled"] != nil || !strings.Contains(r.resource, "courier") || log.Len() > 0 {
					t.Fatalf("got %v from %s\n%s", r.spans, r.resource, log)
				}
				span := r.spans["sampled"]
				got := fmt.Sprintf("%x %x %s %s %s %s", span.GetTraceId(), span.GetParentSpanId(), span.GetTraceState(), span.GetName(), span.GetKind(), attributeOf(span, "relay.outcome"))
				if want := traceID + " " + writerSpan + " vendor=1 send app/events SPAN_KIND_PRODUCER accepted"; got != want || span.GetStartTimeUnixNano() != uint64(call.Began.UnixNano()) {
					t.Errorf("got  %s\nwant %s", got, want)
				}
				if length := len(attributeOf(span, "relay.aggregate_id")); length == 0 || length > 300 {
					t.Errorf("an attribute of %d bytes", length)
				}
				if failed := r.spans["failed"].GetStatus(); failed.GetCode() != tracepb.Status_STATUS_CODE_ERROR || failed.GetMessage() != "slow down" {
					t.Error(failed)
				}
				if root := r.spans["malformed"]; hex.EncodeToString(root.GetTraceId()) == traceID || len(root.GetParentSpanId()) > 0 {
					t.Error(root)
				}
			})
		}
	}
}

func TestRejectedSpansAreNotCountedAsExported(t *testing.T) {
	for _, transport := range []string{"http", "grpc"} {
		for _, compression := range []string{"none", "gzip"} {
			r := &receiver{spans: map[string]*tracepb.Span{}, partial: &collectorpb.ExportTracePartialSuccess{RejectedSpans: 3, ErrorMessage: secret}}
			setVariables(t, append(r.listen(t, transport), "~COMPRESSION="+compression, "~HEADERS=authorization="+secret)...)
			var log bytes.Buffer
			registry := prometheus.NewRegistry()
			tracer, err := tracing.FromEnvironment(slog.New(slog.NewTextHandler(&log, nil)), registry)
			if err != nil {
				t.Fatal(err)
			}
			tracer.Record(sampleCall())
			if err := tracer.Flush(t.Context()); err != nil {
				t.Fatal(err)
			}
			tracer.Close()
			families, err := registry.Gather() // They are sorted, so the exported spans come first.
			if err != nil {
				t.Fatal(err)
			}
			exported := families[0].GetMetric()[0].GetCounter().GetValue()
			if exported != 1 || !strings.Contains(log.String(), "rejected 3 of 4") || strings.Contains(log.String(), secret) {
				t.Errorf("%s, %s: %v exported, and the log is %q", transport, compression, exported, log.String())
			}
		}
	}
}

func TestSamplerCanLeaveItToTheWriter(t *testing.T) {
	r := &receiver{spans: map[string]*tracepb.Span{}}
	tracer, _ := start(t, append(r.listen(t, "http"), "~HEADERS=authorization="+secret, "TRACES_SAMPLER=parentbased_always_off")...)
	tracer.Record(sampleCall())
	if err := tracer.Flush(t.Context()); err != nil {
		t.Fatal(err)
	}
	if tracer.Close(); len(r.spans) != 2 || r.spans["sampled"] == nil || r.spans["failed"] == nil || !strings.Contains(r.resource, `"relay"`) {
		t.Errorf("got %v from %s", r.spans, r.resource)
	}
}

func TestRefusalIsLoggedWithoutSecrets(t *testing.T) {
	for transport, want := range map[string]string{"http": "HTTP 400", "grpc": `gRPC status \"16\"`, "closed": "refused"} {
		closed := httptest.NewServer(nil)
		closed.Close()
		variables := []string{"~TRACES_ENDPOINT=" + closed.URL + "/?key=hunter3"}
		if transport != "closed" {
			variables = (&receiver{}).listen(t, transport)
		}
		tracer, log := start(t, append(variables, "~HEADERS=authorization=hunter3")...)
		tracer.Record(sampleCall())
		_ = tracer.Flush(t.Context())
		if tracer.Close(); !strings.Contains(log.String(), want) || strings.Contains(log.String(), "hunter3") {
			t.Errorf("%s: %s", transport, log)
		}
	}
}

// The collector answers only once the test is over, so anything that waited for it would never return.
func TestHangingCollectorHoldsNothingUp(t *testing.T) {
	asked, over := make(chan struct{}, 100), make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		asked <- struct{}{}
		<-over
	}))
	defer server.Close()
	defer close(over)
	tracer, _ := start(t, "~ENDPOINT="+server.URL, "~TIMEOUT=3600000", "BSP_EXPORT_TIMEOUT=3600000", "BSP_MAX_QUEUE_SIZE=8", "BSP_MAX_EXPORT_BATCH_SIZE=4")
	tracer.Record(sampleCall())
	<-asked
	for range 1000 {
		tracer.Record(sampleCall())
	}
	if tracer.Close(); len(asked) > 0 {
		t.Error("the first export had ended")
	}
}

func TestOffUnlessAskedAndThenFree(t *testing.T) {
	for _, variables := range [][]string{
		{}, {"SERVICE_NAME=relay"}, {"~ENDPOINT=http://127.0.0.1:1", "SDK_DISABLED=TRUE"}, {"~ENDPOINT=http://127.0.0.1:1", "TRACES_EXPORTER=none"},
	} {
		setVariables(t, variables...)
		tracer, err := tracing.FromEnvironment(nil, nil)
		if tracer != nil || err != nil {
			t.Fatal(variables, err)
		}
		call := sampleCall()
		if allocations := testing.AllocsPerRun(100, func() { tracer.Record(call) }); allocations > 0 {
			t.Errorf("%v allocations", allocations)
		}
		tracer.Close()
	}
}

func TestBadVariableIsNamedButNotShown(t *testing.T) {
	for _, line := range []string{
		"TRACES_EXPORTER=hunter2", "~ENDPOINT=hunter2:4318", "~TRACES_ENDPOINT=http://u:hunter2@[", "~PROTOCOL=http/json", "~COMPRESSION=hunter2",
		"~TIMEOUT=10s", "~HEADERS=hunter2", "~HEADERS=a=hunter2%0A", "~TRACES_HEADERS=a b=hunter2", "~CERTIFICATE=hunter2", "~CLIENT_CERTIFICATE=hunter2",
	} {
		setVariables(t, "~ENDPOINT=http://127.0.0.1:1", line)
		name, _, _ := strings.Cut(strings.TrimPrefix(line, "~"), "=")
		if tracer, err := tracing.FromEnvironment(nil, nil); tracer != nil || err == nil || !strings.Contains(err.Error(), name+": ") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", line, err)
		}
	}
}

func TestDaemonLinksNoGRPC(t *testing.T) {
	listing, err := exec.Command("go", "list", "-deps", "github.com/relay/relay/cmd/relay").Output()
	if err != nil || !bytes.Contains(listing, []byte("internal/tracing")) || bytes.Contains(listing, []byte("google.golang.org/grpc")) {
		t.Error("the daemon links gRPC, or cannot be listed: ", err)
	}
}
