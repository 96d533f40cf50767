package tracing

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// settings say how to reach a collector.
type settings struct {
	url        string
	grpc, gzip bool
	headers    http.Header
	timeout    time.Duration
	tls        *tls.Config
}

// variable is one of the OTLP exporter's. Errors give its name and never its value, which may be a secret.
type variable struct{ name, value string }

// lookup prefers the variable for traces to the one for all signals.
func lookup(suffix string) variable {
	name := "OTEL_EXPORTER_OTLP_TRACES_" + suffix
	if strings.TrimSpace(os.Getenv(name)) == "" {
		name = "OTEL_EXPORTER_OTLP_" + suffix
	}
	return variable{name, strings.TrimSpace(os.Getenv(name))}
}

func (v variable) invalid(fix string) error { return fmt.Errorf("%s: %s", v.name, fix) }

// wanted reports whether the variables turn tracing on. Unlike the standard, relay does not export to localhost by default.
func wanted() (bool, error) {
	exporter := strings.ToLower(strings.TrimSpace(os.Getenv("OTEL_TRACES_EXPORTER")))
	switch {
	case strings.EqualFold(strings.TrimSpace(os.Getenv("OTEL_SDK_DISABLED")), "true"), exporter == "none":
		return false, nil
	case exporter != "" && exporter != "otlp":
		return false, variable{name: "OTEL_TRACES_EXPORTER"}.invalid("use otlp or none")
	}
	return exporter == "otlp" || lookup("ENDPOINT").value != "", nil
}

func readSettings() (s settings, err error) {
	protocol := lookup("PROTOCOL")
	s.grpc = protocol.value == "grpc"
	if !s.grpc && protocol.value != "" && protocol.value != "http/protobuf" {
		return s, protocol.invalid("use http/protobuf or grpc")
	}
	compression := lookup("COMPRESSION")
	s.gzip = compression.value == "gzip"
	if !s.gzip && compression.value != "" && compression.value != "none" {
		return s, compression.invalid("use gzip or none")
	}
	s.timeout = 10 * time.Second
	if timeout := lookup("TIMEOUT"); timeout.value != "" {
		milliseconds, err := strconv.ParseInt(timeout.value, 10, 32)
		if err != nil || milliseconds <= 0 {
			return s, timeout.invalid("write a number of milliseconds above zero")
		}
		s.timeout = time.Duration(milliseconds) * time.Millisecond
	}
	if s.url, err = readEndpoint(s.grpc); err != nil {
		return s, err
	}
	if s.headers, err = parseHeaders(lookup("HEADERS")); err != nil {
		return s, err
	}
	s.tls, err = readTLS()
	return s, err
}

func readEndpoint(grpc bool) (string, error) {
	endpoint := lookup("ENDPOINT")
	switch {
	case endpoint.value == "" && grpc:
		endpoint.value = "http://localhost:4317"
	case endpoint.value == "":
		endpoint.value = "http://localhost:4318"
	case !grpc || strings.Contains(endpoint.value, "://"):
		// Only a gRPC endpoint may leave out the scheme.
	case strings.EqualFold(lookup("INSECURE").value, "true"):
		endpoint.value = "http://" + endpoint.value
	default:
		endpoint.value = "https://" + endpoint.value
	}
	address, err := url.Parse(endpoint.value)
	switch {
	case err != nil || address.Host == "" || address.Scheme != "http" && address.Scheme != "https":
		return "", endpoint.invalid("write a URL like http://collector:4318")
	case grpc:
		address.Path = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
	case endpoint.name == "OTEL_EXPORTER_OTLP_ENDPOINT":
		address.Path = strings.TrimSuffix(address.Path, "/") + "/v1/traces"
	}
	return address.String(), nil
}

var headerName = regexp.MustCompile("^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")

func parseHeaders(list variable) (http.Header, error) {
	headers := http.Header{}
	for pair := range strings.SplitSeq(list.value, ",") {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		name, value, found := strings.Cut(pair, "=")
		name = strings.TrimSpace(name)
		value, err := url.PathUnescape(strings.TrimSpace(value))
		hasControl := strings.ContainsFunc(value, func(char rune) bool { return char < ' ' || char == 0x7f })
		if !found || err != nil || !headerName.MatchString(name) || hasControl {
			return nil, list.invalid("write name=value pairs with commas between them, and percent-encode the values")
		}
		headers.Add(name, value)
	}
	return headers, nil
}

func readTLS() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if authority := lookup("CERTIFICATE"); authority.value != "" {
		text, err := os.ReadFile(authority.value)
		config.RootCAs = x509.NewCertPool()
		if err != nil || !config.RootCAs.AppendCertsFromPEM(text) {
			return nil, authority.invalid("name a readable file of PEM certificates")
		}
	}
	if certificate, key := lookup("CLIENT_CERTIFICATE"), lookup("CLIENT_KEY"); certificate.value != "" || key.value != "" {
		pair, err := tls.LoadX509KeyPair(certificate.value, key.value)
		if err != nil {
			return nil, certificate.invalid("name a readable PEM certificate, and its key in " + key.name)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
