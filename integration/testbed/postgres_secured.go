package testbed

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
)

// SecuredPostgres is a server, and PgBouncer in front of it, that let a user in only over TLS and with SCRAM.
// The superuser, who is the test itself, still needs neither.
type SecuredPostgres struct {
	*Postgres
	Pooler *Pooler

	rootFile string
}

const securedAccess = `host all postgres 127.0.0.1/32 trust
hostssl all all 127.0.0.1/32 scram-sha-256
`

const securedPooling = `auth_type = scram-sha-256
client_tls_sslmode = require
client_tls_cert_file = %[1]s
client_tls_key_file = %[2]s
server_tls_sslmode = verify-ca
server_tls_ca_file = %[1]s
`

// StartSecuredPostgres makes the users, with the Password and no privileges of their own.
func StartSecuredPostgres(identity Certificate, users ...string) (*SecuredPostgres, error) {
	server, err := StartPostgres("password_encryption=scram-sha-256")
	if err != nil {
		return nil, err
	}
	s := &SecuredPostgres{Postgres: server, rootFile: identity.CertFile}
	if err := s.secure(identity, users); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *SecuredPostgres) secure(identity Certificate, users []string) error {
	var roles, logins string
	for _, user := range users {
		roles += fmt.Sprintf("CREATE ROLE %s LOGIN PASSWORD '%s';", user, Password)
		logins += fmt.Sprintf("%q %q\n", user, Password)
	}
	data := filepath.Join(s.box.dir, "data")
	certFile, keyFile := filepath.Join(data, "server.crt"), filepath.Join(data, "server.key")
	err := cmp.Or(
		Exec(s.URL("postgres"), roles),
		s.box.take(identity.CertFile, certFile),
		s.box.take(identity.KeyFile, keyFile),
		os.WriteFile(filepath.Join(data, "pg_hba.conf"), []byte(securedAccess), 0o600),
		s.Set("ssl", "on"))
	if err == nil {
		s.Pooler, err = startPooler(s.Postgres, fmt.Sprintf(securedPooling, certFile, keyFile), logins)
	}
	return err
}

// take copies a file so that only the sandbox's user can read it.
func (s sandbox) take(from, to string) error {
	content, err := os.ReadFile(from)
	if err == nil {
		err = os.WriteFile(to, content, 0o600)
	}
	if err == nil && s.user != nil {
		err = os.Chown(to, int(s.user.Uid), int(s.user.Gid))
	}
	return err
}

// UserURL checks the certificate at the port, which is the server's or the pooler's.
func (s *SecuredPostgres) UserURL(user string, port int, database string) string {
	return fmt.Sprintf("postgres://%s:%s@%s/%s?sslmode=verify-full&sslrootcert=%s", user, Password, Loopback(port), database, url.QueryEscape(s.rootFile))
}

// Close ends both.
func (s *SecuredPostgres) Close() {
	if s.Pooler != nil {
		s.Pooler.Close()
	}
	s.Postgres.Close()
}
