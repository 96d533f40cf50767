package postgres

// Login has the keys with which both sources, and their state store, log in. The zero value uses the url's password.
type Login struct {
	// Auth is "password", or "aws-iam" for a new RDS token on each connection; see docs/secrets.md#aws-iam. The default is
	// "password".
	Auth string `yaml:"auth"`
	// Region is the database's AWS region, for `auth: aws-iam`. The default is the one in the host name, or else the AWS
	// config's.
	Region string `yaml:"region"`
	// RoleARN is a role for `auth: aws-iam` to assume. The default is none.
	RoleARN string `yaml:"role_arn"`
	// CurrentURL, if set, is asked before each connection, from any goroutine. If its value names the same host, port and
	// database as URL, the connection takes its user and password.
	CurrentURL interface{ Value() string } `yaml:"-" json:"-" follows:"url"`
}
