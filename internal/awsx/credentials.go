package awsx

import (
	"context"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"

	"github.com/relay/relay/internal/expiring"
)

// idpUnreachable is the code with which STS says that it could not reach the issuer of a web identity token.
const idpUnreachable = "IDPCommunicationError"

// credentialRetryer makes three attempts. For a web identity, the SDK adds InvalidIdentityToken to the codes that it retries.
func credentialRetryer() aws.Retryer {
	return retry.AddWithErrorCodes(retry.NewStandard(func(options *retry.StandardOptions) {
		options.MaxBackoff = 300 * time.Millisecond
		options.RateLimiter = ratelimit.None
	}), idpUnreachable)
}

// instanceExtension is how much longer an EC2 instance's credentials are used each time that its metadata service fails.
// AWS keeps them valid during such an outage, and the SDK's own cache relies on that too.
const instanceExtension = 10 * time.Minute

// renewEarly takes over from the SDK's cache. With an expiry window, that cache fetches short-lived
// credentials for every request, and fails a request when a renewal fails while the old credentials still work.
func renewEarly(provider aws.CredentialsProvider) aws.CredentialsProvider {
	var last aws.Credentials
	return aws.CredentialsProviderFunc(expiring.New(func(ctx context.Context) (aws.Credentials, time.Time, error) {
		if cache, cached := provider.(*aws.CredentialsCache); cached {
			cache.Invalidate()
		}
		keys, err := provider.Retrieve(ctx)
		switch {
		case err == nil:
			last = keys
		case last.Source == ec2rolecreds.ProviderName:
			last.Expires = time.Now().Add(instanceExtension)
		default:
			return keys, time.Time{}, withoutSecrets(err)
		}
		if !last.CanExpire {
			return last, time.Time{}, nil
		}
		return last, last.Expires, nil
	}).Get)
}
