package pgdb

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/relay/relay"
)

// UndefinedTable is the SQLSTATE for a table that does not exist.
const UndefinedTable = "42P01"

// Code returns the SQLSTATE in err, or "".
func Code(err error) string {
	if serverError, ok := errors.AsType[*pgconn.PgError](err); ok {
		return serverError.Code
	}
	return ""
}

// IsBadEncoding reports stored text that the server cannot convert to UTF-8.
func IsBadEncoding(err error) bool { return Code(err) == "22021" || Code(err) == "22P05" }

// IsSlow reports a statement that the server ended, as it does at statement_timeout.
func IsSlow(err error) bool { return Code(err) == "57014" }

// classify marks the errors that waiting cannot fix, and adds the fix.
func classify(err error) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	var fix string
	switch code := Code(err); {
	case untrusted:
		fix = "check the host name and sslrootcert in the source's url"
	case strings.HasPrefix(code, "28"):
		fix = "check the user and password in the source's url, and pg_hba.conf"
	case code == "3D000":
		fix = "check the database name in the source's url"
	case code == "42501":
		fix = "grant the privileges listed in docs/reference/postgres.md, and for the WAL in docs/reference/wal.md"
	case code == UndefinedTable || code == "3F000":
		fix = "run `relay init`"
	case code == "42703" || code == "42883":
		fix = "relay needs Postgres 13 or later, and the table that `relay init --print` shows"
	case code == "53400":
		fix = "raise that limit on the server"
	case code == "25006":
		// This ends without a change to relay's config, so a route keeps retrying.
		return fmt.Errorf("%w; %s", err, readOnlyAdvice)
	default:
		return err
	}
	return relay.Misconfigured.Wrap(fmt.Errorf("%w; %s", err, fix))
}

// connectError shortens pgx's report, which has a line for every address and TLS mode tried.
type connectError struct {
	text  string
	cause error
}

func (e *connectError) Error() string { return e.text }
func (e *connectError) Unwrap() error { return e.cause }

// IsConnectError reports whether err is a failure to connect or to log in.
func IsConnectError(err error) bool {
	_, found := errors.AsType[*connectError](err)
	return found
}

func describeConnectError(config *pgx.ConnConfig, err error) error {
	text := err.Error()
	if errors.Is(err, ErrReadOnly) {
		text = ErrReadOnly.Error()
	} else if serverError, ok := errors.AsType[*pgconn.PgError](err); ok {
		text = serverError.Error()
	} else if socket, ok := errors.AsType[*net.OpError](err); ok {
		text = socket.Err.Error() + "; check that it is running, and the source's url"
	} else if errors.Is(err, errStandby) {
		text = errStandby.Error()
	} else if errors.Is(err, context.DeadlineExceeded) {
		text = "no answer from Postgres in time; check that it is running, and the network between"
	} else if cause := errors.Unwrap(err); cause != nil {
		text = cause.Error()
		text = text[strings.LastIndexByte(text, '\n')+1:]
	}
	return &connectError{fmt.Sprintf("cannot connect to Postgres at %s:%d: %s", config.Host, config.Port, text), err}
}
