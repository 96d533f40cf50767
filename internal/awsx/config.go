// Package awsx sets up AWS clients the way every relay adapter needs them: with
// no retries of their own, and with errors classified as outcomes.
package awsx

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials/stscreds"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"github.com/aws/smithy-go/logging"

	"github.com/relay/relay"
)

// Options are the settings that all AWS adapters share.
type Options struct {
	// Region overrides the environment's.
	Region string
	// FallbackRegion is used if neither Region nor the environment gives one.
	FallbackRegion string
	// RoleARN is a role to assume with the default chain's credentials.
	RoleARN string
	// Connections is how many to keep open to one host.
	Connections int
}

// The pauses between a sink's Describe calls, whose quotas are low. Only tests change them.
var (
	// RecheckEvery separates two reads of a destination's settings.
	RecheckEvery = 10 * time.Second
	// ConfirmEvery keeps many routes within EventBridge's quota of 50 calls a second, which all operations but PutEvents share.
	ConfirmEvery = time.Second
)

// CheckURL validates an optional http or https URL without quoting it.
func CheckURL(key, text string) (*url.URL, error) {
	parsed, err := url.Parse(text)
	if err != nil || text != "" && (parsed.Host == "" || parsed.User != nil || parsed.Scheme != "https" && parsed.Scheme != "http") {
		const problem = "not usable; give a URL that starts with https:// or http:// and has no user or password"
		return nil, &relay.ConfigError{Key: key, Problem: problem}
	}
	return parsed, nil
}

// CheckRole validates an optional role's ARN.
func CheckRole(key, arn string) error {
	if arn != "" && (!strings.HasPrefix(arn, "arn:") || !strings.Contains(arn, ":role/")) {
		return &relay.ConfigError{Key: key, Problem: "not a role; give one like arn:aws:iam::123456789012:role/relay"}
	}
	return nil
}

// credentialTimeout bounds a request for credentials. All callers wait for one such request, which has none of their deadlines.
const credentialTimeout = 10 * time.Second

// Load resolves the default credential chain and proves that it yields credentials.
func Load(ctx context.Context, options Options) (aws.Config, error) {
	client := awshttp.NewBuildableClient().WithTransportOptions(func(transport *http.Transport) {
		transport.MaxIdleConnsPerHost = max(transport.MaxIdleConnsPerHost, options.Connections)
		transport.MaxIdleConns = max(transport.MaxIdleConns, options.Connections)
	})
	loaded, err := config.LoadDefaultConfig(ctx,
		config.WithRegion(options.Region),
		config.WithDefaultRegion(options.FallbackRegion),
		config.WithHTTPClient(client.WithTimeout(credentialTimeout)),
		config.WithLogger(logging.Nop{}),
		// The SDK's caches must report the true expiry, from which renewEarly counts.
		config.WithCredentialsCacheOptions(func(cache *aws.CredentialsCacheOptions) { cache.ExpiryWindow = 0 }),
		config.WithRetryer(credentialRetryer))
	if err != nil {
		return aws.Config{}, relay.Misconfigured.Wrap(fmt.Errorf("cannot load the AWS configuration: %w", err))
	}
	// AWS_MAX_ATTEMPTS would otherwise turn retries back on.
	loaded.RetryMaxAttempts = 0
	// The SDK may have rebuilt the client, to add AWS_CA_BUNDLE.
	if rebuilt, ok := loaded.HTTPClient.(*awshttp.BuildableClient); ok {
		client = rebuilt.WithTimeout(0)
	}
	loaded.HTTPClient = wholeBodyClient{loaded.HTTPClient}
	loaded.APIOptions = append(loaded.APIOptions, trimErrors)
	loaded.Credentials = renewEarly(loaded.Credentials)
	if options.RoleARN != "" {
		provider := stscreds.NewAssumeRoleProvider(sts.NewFromConfig(loaded), options.RoleARN,
			func(role *stscreds.AssumeRoleOptions) { role.RoleSessionName = "relay" })
		loaded.Credentials = renewEarly(provider)
	}
	// The clients that fetch credentials have been built by now, and only they retry.
	loaded.Retryer = func() aws.Retryer { return aws.NopRetryer{} }
	loaded.HTTPClient = wholeBodyClient{client}
	if _, err := loaded.Credentials.Retrieve(ctx); err != nil {
		return aws.Config{}, classifyCredentialError(withoutSecrets(err))
	}
	return loaded, nil
}

// LoadRegional is Load for a resource whose name does not tell its region.
func LoadRegional(ctx context.Context, options Options) (aws.Config, error) {
	config, err := Load(ctx, options)
	if err == nil && config.Region == "" {
		err = relay.Misconfigured.Wrap(errors.New("no AWS region; set the source's key region, or AWS_REGION"))
	}
	return config, err
}

// SetEndpoint overrides a client's BaseEndpoint, unless endpoint is empty.
func SetEndpoint(base **string, endpoint string) {
	if endpoint != "" {
		*base = &endpoint
	}
}

// wholeBodyClient gives net/http a request body of its own. The SDK closes the
// original when the reply's headers arrive, and if net/http is still reading it
// then, the connection is dropped under a successful reply.
type wholeBodyClient struct{ next aws.HTTPClient }

func (c wholeBodyClient) Do(request *http.Request) (*http.Response, error) {
	if request.Body != nil && request.ContentLength > 0 {
		body := make([]byte, request.ContentLength)
		if _, err := io.ReadFull(request.Body, body); err != nil {
			return nil, err
		}
		request.Body = io.NopCloser(bytes.NewReader(body))
	}
	return c.next.Do(request)
}
