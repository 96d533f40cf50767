package pgdb

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/awsx"
)

// Login has the fields of postgres.Login, which converts to it.
type Login struct {
	Auth, Region, RoleARN string
	CurrentURL            interface{ Value() string }
}

// ParseLogin is ParseURL for a source or a store, whose password may change while it runs.
func ParseLogin(url string, login Login) (*Config, error) {
	config, urlErr := ParseURL(url)
	if err := errors.Join(urlErr, login.check()); err != nil {
		return nil, err
	}
	config.login = login
	if login.Auth == authIAM {
		config.iam = &iamLogin{region: login.Region, roleARN: login.RoleARN}
		if err := restrictForIAM(config.ConnConfig.Copy()); err != nil {
			return nil, err
		}
	}
	return config, nil
}

func (l Login) check() error {
	var problems []error
	onlyForIAM := func(key, value string) {
		if value != "" {
			problems = append(problems, &relay.ConfigError{Key: key,
				Problem: "has no effect without `auth: aws-iam`; add that, or remove this key"})
		}
	}
	switch l.Auth {
	case "", "password":
		onlyForIAM("region", l.Region)
		onlyForIAM("role_arn", l.RoleARN)
	case authIAM:
		if l.Region != "" && !regionName.MatchString(l.Region) {
			problems = append(problems, &relay.ConfigError{Key: "region", Problem: "not a region; give one like eu-west-1"})
		}
		problems = append(problems, awsx.CheckRole("role_arn", l.RoleARN))
	default:
		problems = append(problems, &relay.ConfigError{Key: "auth", Problem: "unknown way to log in; use password or aws-iam"})
	}
	return errors.Join(problems...)
}

// logIn gives one connection the user and the password that are valid now.
func (c *Config) logIn(ctx context.Context, attempt *pgx.ConnConfig) error {
	if c.login.CurrentURL != nil {
		// A route that is stopping for a rotation stores its last checkpoint this way. It must not store it in another database.
		current, err := ParseURL(c.login.CurrentURL.Value())
		if err == nil && slices.Equal(servers(current.ConnConfig), servers(attempt)) && current.Database == attempt.Database {
			attempt.User = current.User
			attempt.Password = current.Password
		}
	}
	if c.iam == nil {
		return nil
	}
	return c.iam.logIn(ctx, attempt)
}

// servers lists each host and port once, in an order that load_balance_hosts does not change.
func servers(config *pgx.ConnConfig) []string {
	var list []string
	for _, address := range addressesOf(config) {
		list = append(list, fmt.Sprint(address.Host, ":", address.Port))
	}
	slices.Sort(list)
	return slices.Compact(list)
}

// classifyLogin is classify for the error of a connection that could not be opened.
func (c *Config) classifyLogin(err error) error {
	if c.iam != nil && strings.HasPrefix(Code(err), "28") {
		return c.iam.refused(err, c.replicates())
	}
	return classify(err)
}
