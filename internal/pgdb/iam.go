package pgdb

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/feature/rds/auth"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
)

const (
	authIAM       = "aws-iam"
	regionPattern = `[a-z]{2,4}(?:-[a-z]+)+-\d+`
)

var (
	regionName = regexp.MustCompile(`^` + regionPattern + `$`)
	// In China, the region may follow "rds".
	regionInHost = regexp.MustCompile(`\.(?:(` + regionPattern + `)\.rds|rds\.(` + regionPattern + `))\.amazonaws\.com(?:\.cn)?\.?$`)
)

// iamLogin makes the tokens that RDS and Aurora take as passwords. All copies of a Config share one.
type iamLogin struct {
	region, roleARN string
	// renewing is kept only if its credentials expire, and so come from a service and renew themselves.
	// Those in a file are read again for each token.
	renewing atomic.Pointer[aws.Config]
}

func (l *iamLogin) logIn(ctx context.Context, attempt *pgx.ConnConfig) error {
	if err := restrictForIAM(attempt); err != nil {
		return relay.Misconfigured.Wrap(err)
	}
	keys, region, err := l.credentials(ctx, cmp.Or(l.region, regionOf(attempt.Host)))
	if err != nil {
		return fmt.Errorf("cannot make a token for Postgres at %s:%d: %w", attempt.Host, attempt.Port, err)
	}
	endpoint := net.JoinHostPort(attempt.Host, strconv.Itoa(int(attempt.Port)))
	attempt.Password, err = auth.BuildAuthToken(ctx, endpoint, region, attempt.User, credentials.StaticCredentialsProvider{Value: keys})
	return err
}

// credentials also returns the region, which is the AWS config's if the one given is empty.
func (l *iamLogin) credentials(ctx context.Context, region string) (aws.Credentials, string, error) {
	if known := l.renewing.Load(); known != nil {
		if keys, err := known.Credentials.Retrieve(ctx); err == nil {
			return keys, known.Region, nil
		}
	}
	loaded, err := awsx.Load(ctx, awsx.Options{Region: region, RoleARN: l.roleARN})
	if err != nil {
		return aws.Credentials{}, "", err
	}
	if loaded.Region == "" {
		return aws.Credentials{}, "", relay.Misconfigured.Wrap(errors.New("its host name has no AWS region; set the source's region, or AWS_REGION"))
	}
	keys, err := loaded.Credentials.Retrieve(ctx)
	if err != nil {
		// The cause is left out: it may quote what a credential process printed.
		return aws.Credentials{}, "", errors.New("the AWS credentials could not be renewed")
	}
	if keys.CanExpire {
		l.renewing.Store(&loaded)
	}
	return keys, loaded.Region, nil
}

// refused makes the next token start from new credentials, and says what the server's short answer may mean.
func (l *iamLogin) refused(err error, replicating bool) error {
	l.renewing.Store(nil)
	advice := "check that the user is a member of rds_iam, that the AWS identity is allowed rds-db:connect as that user, " +
		"that the url's host is the RDS endpoint and no alias of it, and the region and this machine's clock"
	if replicating {
		advice = "a replication connection needs rds.iam_auth_for_replication = 1 in the parameter group; also " + advice
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("%w; %s", err, advice))
}

func regionOf(host string) string {
	if match := regionInHost.FindStringSubmatch(strings.ToLower(host)); match != nil {
		return match[1] + match[2]
	}
	return ""
}

// restrictForIAM leaves only the ways to connect on which a token may be sent. The server asks for it in clear text.
func restrictForIAM(config *pgx.ConnConfig) error {
	network, _ := pgconn.NetworkAddress(config.Host, config.Port)
	if network == "unix" || len(servers(config)) > 1 {
		return &relay.ConfigError{Key: "auth",
			Problem: "aws-iam signs a token for one host and port; give the endpoint of the instance, the cluster or the proxy alone in url"}
	}
	if strings.EqualFold(config.Host, "localhost") || net.ParseIP(config.Host).IsLoopback() {
		config.AfterNetConnect = requireTLSOrLoopback
		return nil
	}
	secured := slices.DeleteFunc(addressesOf(config), func(address *pgconn.FallbackConfig) bool { return address.TLSConfig == nil })
	if len(secured) == 0 {
		return &relay.ConfigError{Key: "auth",
			Problem: "aws-iam needs TLS; in url, set sslmode=verify-full, and sslrootcert to the path of the RDS certificate bundle"}
	}
	config.TLSConfig = secured[0].TLSConfig
	config.Fallbacks = secured[1:]
	return nil
}

// requireTLSOrLoopback covers a url whose host is localhost, and whose hostaddr is another machine.
func requireTLSOrLoopback(_ context.Context, _ *pgconn.Config, conn net.Conn) (net.Conn, error) {
	_, secure := conn.(*tls.Conn)
	if address, isTCP := conn.RemoteAddr().(*net.TCPAddr); secure || isTCP && address.IP.IsLoopback() {
		return conn, nil
	}
	return conn, relay.Misconfigured.Wrap(errors.New("aws-iam needs TLS to a server that is not on loopback; set sslmode=verify-full"))
}
