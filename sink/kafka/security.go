package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/sasl"
	mskiam "github.com/twmb/franz-go/pkg/sasl/aws"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
	"github.com/relay/relay/sink/internal/tlsx"
	"github.com/relay/relay/sink/kafka/internal/producer"
)

// TLS holds paths of PEM files. They are read again for each new connection.
type TLS struct {
	// CAFile replaces the system's trusted roots.
	CAFile string `yaml:"ca_file"`
	// CertFile is the client's certificate, for mutual TLS. By default there is none.
	CertFile string `yaml:"cert_file"`
	// KeyFile is that certificate's unencrypted key.
	KeyFile string `yaml:"key_file"`
	// ServerName replaces the broker's host name when its certificate is checked.
	ServerName string `yaml:"server_name"`
}

func (t *TLS) load() (*tls.Config, error) { return (*tlsx.Files)(t).Load() }

// SASL says how to log in.
type SASL struct {
	// Mechanism is "plain", "scram-sha-256" or "scram-sha-512", with a username and a password. Or it is "oauthbearer", with
	// OAuth client credentials; see docs/reference/sinks.md#oauth. Or it is "aws-msk-iam", which needs "tls" and uses the AWS SDK's
	// default credential chain. Required with "sasl".
	Mechanism string `yaml:"mechanism" choices:"plain,scram-sha-256,scram-sha-512,oauthbearer,aws-msk-iam,PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER,AWS_MSK_IAM"`
	// Username is the user to log in as.
	Username string `yaml:"username"`
	// Password is that user's password. Take it from a variable.
	Password string `yaml:"password"`
	// RoleARN is a role for "aws-msk-iam" to assume. The default is none.
	RoleARN string `yaml:"role_arn"`
	// OAuth has the keys of "oauthbearer". It is a pointer so that two SASL values can be compared.
	OAuth *OAuth `yaml:",inline"`
}

const mskIAM = "aws-msk-iam"

var logins = map[string]func(user, password string) sasl.Mechanism{
	"plain": func(user, password string) sasl.Mechanism {
		return plain.Auth{User: user, Pass: password}.AsMechanism()
	},
	"scram-sha-256": func(user, password string) sasl.Mechanism {
		return scram.Auth{User: user, Pass: password}.AsSha256Mechanism()
	},
	"scram-sha-512": func(user, password string) sasl.Mechanism {
		return scram.Auth{User: user, Pass: password}.AsSha512Mechanism()
	},
	// These have no password.
	mskIAM: nil, oauthBearer: nil,
}

// name also accepts Kafka's own spelling, such as AWS_MSK_IAM.
func (s *SASL) name() string { return strings.ReplaceAll(strings.ToLower(s.Mechanism), "_", "-") }

func (s *SASL) check(hasTLS bool) error {
	if s == nil {
		return nil
	}
	if _, err := choose("sasl.mechanism", s.name(), logins); err != nil {
		return err
	}
	var errs []error
	refuse := func(key, problem string) { errs = append(errs, &relay.ConfigError{Key: key, Problem: problem}) }
	iam, oauth := s.name() == mskIAM, s.name() == oauthBearer
	switch {
	case iam && (s.Username != "" || s.Password != ""):
		refuse("sasl.mechanism", mskIAM+" uses AWS credentials; remove username and password")
	case oauth && (s.Username != "" || s.Password != ""):
		refuse("sasl.mechanism", oauthBearer+" uses client_id and client_secret; remove username and password")
	case !iam && !oauth:
		if s.Username == "" {
			refuse("sasl.username", "required with the mechanism "+s.name()+"; add it under sasl")
		}
		if s.Password == "" {
			refuse("sasl.password", "required with the mechanism "+s.name()+"; add it under sasl")
		}
	}
	if iam && !hasTLS {
		refuse("sasl.mechanism", mskIAM+" needs TLS; add `tls: true` to the sink")
	}
	if iam {
		errs = append(errs, awsx.CheckRole("sasl.role_arn", s.RoleARN))
	} else if s.RoleARN != "" {
		refuse("sasl.role_arn", "only "+mskIAM+" can assume a role; remove it")
	}
	return errors.Join(append(errs, cmp.Or(s.OAuth, &OAuth{}).check(oauth))...)
}

func (s *SASL) mechanisms(ctx context.Context, files *TLS) ([]sasl.Mechanism, error) {
	if s == nil {
		return nil, nil
	}
	if s.name() == oauthBearer {
		mechanism, err := s.OAuth.mechanism(files)
		return []sasl.Mechanism{mechanism}, err
	}
	if s.name() != mskIAM {
		return []sasl.Mechanism{logins[s.name()](s.Username, s.Password)}, nil
	}
	// The region only picks the STS endpoint; the signature takes the broker's.
	config, err := awsx.Load(ctx, awsx.Options{FallbackRegion: "us-east-1", RoleARN: s.RoleARN})
	if err != nil {
		return nil, err
	}
	return []sasl.Mechanism{mskiam.ManagedStreamingIAM(func(ctx context.Context) (mskiam.Auth, error) {
		keys, err := config.Credentials.Retrieve(ctx)
		if err != nil {
			return mskiam.Auth{}, producer.CannotLogIn(awsx.Outcome(err).Wrap(fmt.Errorf("cannot renew the AWS credentials: %w", err)))
		}
		return mskiam.Auth{
			AccessKey: keys.AccessKeyID, SecretKey: keys.SecretAccessKey, SessionToken: keys.SessionToken, UserAgent: "relay",
		}, nil
	})}, nil
}
