// Package fakerds stands in for IAM database authentication, in front of a Postgres server that trusts its users.
// It checks a token as the RDS user guide and the Signature Version 4 reference describe it, without the AWS SDK.
package fakerds

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
)

const longestLife = 15 * time.Minute

// Server accepts TLS connections on loopback.
type Server struct {
	Address string
	// Replications counts the replication connections that logged in, and Refusals all that did not.
	Replications, Refusals atomic.Int64
	// RefuseReplication acts like rds.iam_auth_for_replication = 0.
	RefuseReplication atomic.Bool

	listener         net.Listener
	upstream, region string
	identity         tls.Certificate

	mutex sync.Mutex
	// keys has each secret key by its id.
	keys map[string]string
	// expired is the time up to which tokens count as older than 15 minutes.
	expired time.Time
	conns   []net.Conn
}

// Start accepts tokens that are signed with the testbed's dummy credentials.
func Start(upstream, region string, identity tls.Certificate) (*Server, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	s := &Server{Address: listener.Addr().String(), listener: listener, upstream: upstream, region: region, identity: identity}
	s.AcceptOnly("dummy", "dummy")
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			s.mutex.Lock()
			s.conns = append(s.conns, conn)
			s.mutex.Unlock()
			go s.serve(conn)
		}
	}()
	return s, nil
}

// AcceptOnly replaces the access key.
func (s *Server) AcceptOnly(id, secret string) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.keys = map[string]string{id: secret}
}

// ExpireTokens refuses every token that has been made so far, and ends all connections.
// A token's time is in whole seconds, so those of the rest of this second are refused too.
func (s *Server) ExpireTokens() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.expired = time.Now()
	for _, conn := range s.conns {
		_ = conn.Close()
	}
	s.conns = nil
}

// Close ends all connections.
func (s *Server) Close() {
	_ = s.listener.Close()
	s.ExpireTokens()
}

func (s *Server) serve(conn net.Conn) {
	defer conn.Close()
	message, _ := pgproto3.NewBackend(conn, conn).ReceiveStartupMessage()
	if _, wantsTLS := message.(*pgproto3.SSLRequest); !wantsTLS {
		refuse(conn, "pg_hba.conf rejects connection, no encryption")
		return
	}
	_, _ = conn.Write([]byte("S"))
	client := tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{s.identity}})
	backend := pgproto3.NewBackend(client, client)
	message, _ = backend.ReceiveStartupMessage()
	startup, ok := message.(*pgproto3.StartupMessage)
	if !ok {
		return
	}
	backend.Send(&pgproto3.AuthenticationCleartextPassword{})
	_ = backend.Flush()
	message, _ = backend.Receive()
	password, ok := message.(*pgproto3.PasswordMessage)
	if !ok {
		return
	}
	user, replicating := startup.Parameters["user"], startup.Parameters["replication"] != ""
	if s.check(password.Password, user) != nil || replicating && s.RefuseReplication.Load() {
		s.Refusals.Add(1)
		refuse(client, fmt.Sprintf("PAM authentication failed for user %q", user))
		return
	}
	if replicating {
		s.Replications.Add(1)
	}
	server, err := net.Dial("tcp", s.upstream)
	if err != nil {
		return
	}
	defer server.Close()
	encoded, _ := startup.Encode(nil)
	_, _ = server.Write(encoded)
	go func() {
		_, _ = io.Copy(client, server)
		_ = conn.Close()
	}()
	_, _ = io.Copy(server, client)
}

func refuse(client io.Writer, reason string) {
	encoded, _ := (&pgproto3.ErrorResponse{Severity: "FATAL", Code: "28000", Message: reason}).Encode(nil)
	_, _ = client.Write(encoded)
}

func (s *Server) check(token, user string) error {
	parsed, err := url.Parse("https://" + token)
	if err != nil {
		return err
	}
	query := parsed.Query()
	date, signature := query.Get("X-Amz-Date"), query.Get("X-Amz-Signature")
	signed, dateErr := time.Parse("20060102T150405Z", date)
	seconds, lifeErr := strconv.Atoi(query.Get("X-Amz-Expires"))
	if err := errors.Join(dateErr, lifeErr); err != nil {
		return err
	}
	id, scope, _ := strings.Cut(query.Get("X-Amz-Credential"), "/")
	s.mutex.Lock()
	secret, expired := s.keys[id], s.expired
	s.mutex.Unlock()
	switch life := time.Duration(seconds) * time.Second; {
	case parsed.Host != s.Address, query.Get("Action") != "connect", query.Get("DBUser") != user:
		return errors.New("made for another endpoint, action or user")
	case secret == "", scope != date[:8]+"/"+s.region+"/rds-db/aws4_request":
		return errors.New("made with another key, or for another region or service")
	case life > longestLife, time.Since(signed) > life, !signed.After(expired):
		return errors.New("expired")
	}
	query.Del("X-Amz-Signature")
	request := fmt.Sprintf("GET\n/\n%s\nhost:%s\n\nhost\n%x", strings.ReplaceAll(query.Encode(), "+", "%20"), s.Address, sha256.Sum256(nil))
	toSign := fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", date, scope, sha256.Sum256([]byte(request)))
	key := []byte("AWS4" + secret)
	for _, part := range append(strings.Split(scope, "/"), toSign) {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(part))
		key = mac.Sum(nil)
	}
	if fmt.Sprintf("%x", key) != signature {
		return errors.New("wrong signature")
	}
	return nil
}
