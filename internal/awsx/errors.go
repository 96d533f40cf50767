package awsx

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/relay/relay"
)

// Code returns the service's error code, or "".
func Code(err error) string {
	if apiError, ok := errors.AsType[smithy.APIError](err); ok {
		return apiError.ErrorCode()
	}
	return ""
}

// codeOutcome classifies the codes that mean the same in every service. Codes come
// in several spellings ("KmsThrottled", "KMS.ThrottlingException"), so it matches by part.
func codeOutcome(code string) (relay.Outcome, bool) {
	code = strings.ToLower(code)
	has := func(part string) bool { return strings.Contains(code, part) }
	switch {
	case has("throttl"), has("throughputexceeded"), has("limitexceeded"):
		return relay.Throttled, true
	case has("expiredtoken"):
		// Only connecting again reloads credentials that came from a file.
		return relay.Broken, true
	case has("requesttimeout"), has("internal"), has("unavailable"), has(strings.ToLower(idpUnreachable)), code == "resourceinuseexception":
		return relay.Retry, true
	case has("accessdenied"), has("authorizationerror"), has("notauthorized"), strings.HasPrefix(code, "kms"),
		has("unrecognizedclient"), has("invalidclienttokenid"), has("signature"):
		return relay.Misconfigured, true
	}
	return relay.Retry, false
}

// Outcome classifies a failed call whose code the service's adapter does not know
// better. It never blames an event.
func Outcome(err error) relay.Outcome {
	if outcome, known := codeOutcome(Code(err)); known {
		return outcome
	}
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		return relay.Misconfigured
	}
	if response, ok := errors.AsType[*smithyhttp.ResponseError](err); ok {
		switch status := response.HTTPStatusCode(); {
		case status == http.StatusTooManyRequests:
			return relay.Throttled
		case status >= 300 && status < 500 && status != http.StatusRequestTimeout:
			return relay.Misconfigured
		}
	}
	return relay.Retry
}

// EntryError is the failure of one entry of a batch. The outcome is for a code that is not common to all services.
func EntryError(code, message string, otherwise relay.Outcome) error {
	outcome, known := codeOutcome(code)
	if !known {
		outcome = otherwise
	}
	return outcome.Wrap(&trimmedError{fmt.Sprintf("%.100s: %.500s", code, message), &smithy.GenericAPIError{Code: code}})
}

// Denied reports whether a call failed because a privilege is missing.
func Denied(err error) bool {
	return strings.Contains(Code(err), "AccessDenied") || strings.Contains(Code(err), "AuthorizationError")
}

// KMSFix is for an error for which BlamesKMS is true. It takes the actions that the caller needs on the key.
func KMSFix(actions string) string {
	return "check that its KMS key is enabled, and that the credentials and the key's policy allow " + actions + " on the key"
}

// BlamesKMS reports whether a call failed at the key with which its resource is encrypted.
func BlamesKMS(err error) bool {
	return strings.HasPrefix(strings.ToLower(Code(err)), "kms") || Denied(err) && strings.Contains(err.Error(), "perform: kms:")
}

// classifyCredentialError takes a failure at the chain's last link, instance
// metadata, to mean that no credentials were provided at all.
func classifyCredentialError(err error) error {
	outcome := Outcome(err)
	if strings.Contains(err.Error(), "no EC2 IMDS role found") {
		outcome = relay.Misconfigured
	}
	return outcome.Wrap(fmt.Errorf("no AWS credentials: %w; set AWS_PROFILE or AWS_ACCESS_KEY_ID, or give the host a role, "+
		"and check role_arn if it is set", err))
}
