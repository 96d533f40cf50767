package pgdb

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
)

// applyTLS applies the TLS parameters that pgx does not know.
func (p *parameters) applyTLS(config *pgx.ConnConfig) error {
	version := func(name string) uint16 { return tls.VersionTLS10 + uint16(slices.Index(tlsVersions, name)) }
	lowest := version(cmp.Or(p.values["ssl_min_protocol_version"], "TLSv1.2"))
	highest := version(cmp.Or(p.values["ssl_max_protocol_version"], "TLSv1.3"))
	if lowest > highest {
		return errors.New("ssl_max_protocol_version is below ssl_min_protocol_version, which is TLSv1.2 by default; raise it")
	}
	for _, address := range addressesOf(config) {
		secured := address.TLSConfig
		if secured == nil {
			continue
		}
		secured.MinVersion, secured.MaxVersion = lowest, highest
		if path := p.values["sslkeylogfile"]; path != "" {
			secured.KeyLogWriter = keyLog(path)
		}
		lists, err := p.readRevocationLists()
		if err != nil {
			return err
		}
		if lists != nil {
			secured.VerifyConnection = func(state tls.ConnectionState) error { return checkRevocation(lists, state.PeerCertificates) }
		}
	}
	return nil
}

// keyLog is the path of a file to which TLS secrets are appended, for a packet analyzer.
type keyLog string

func (path keyLog) Write(line []byte) (int, error) {
	file, err := os.OpenFile(string(path), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return 0, fmt.Errorf("sslkeylogfile: %w", err)
	}
	written, err := file.Write(line)
	return written, cmp.Or(err, file.Close())
}

// listFile matches the names that `openssl rehash` gives to revocation lists.
var listFile = regexp.MustCompile(`^[0-9a-f]{8}\.r\d+$`)

func (p *parameters) readRevocationLists() (lists []*x509.RevocationList, err error) {
	var paths []string
	if path := p.values["sslcrl"]; path != "" {
		paths = append(paths, path)
	}
	if directory := p.values["sslcrldir"]; directory != "" {
		entries, _ := os.ReadDir(directory) // A directory that cannot be read has no list.
		entries = slices.DeleteFunc(entries, func(entry os.DirEntry) bool { return !listFile.MatchString(entry.Name()) })
		if len(entries) == 0 {
			return nil, errors.New("sslcrldir has no revocation list that relay can read; check the path, and run `openssl rehash` on it")
		}
		for _, entry := range entries {
			paths = append(paths, filepath.Join(directory, entry.Name()))
		}
	}
	for _, path := range paths {
		rest, err := os.ReadFile(filepath.Clean(path))
		if err != nil {
			return nil, fmt.Errorf("a file of sslcrl or sslcrldir cannot be read: %w", err)
		}
		before := len(lists)
		for block, rest := pem.Decode(rest); block != nil; block, rest = pem.Decode(rest) {
			if block.Type != "X509 CRL" {
				continue
			}
			list, err := x509.ParseRevocationList(block.Bytes)
			if err != nil {
				return nil, fmt.Errorf("%s, of sslcrl or sslcrldir, must hold version 2 revocation lists: %w", path, err)
			}
			lists = append(lists, list)
		}
		if len(lists) == before {
			return nil, fmt.Errorf("%s, of sslcrl or sslcrldir, has no revocation list in PEM form", path)
		}
	}
	return lists, nil
}

// checkRevocation requires a current list from the issuer of each certificate that the server sent, and that no list names the certificate.
// The lists are trusted as the root certificates are, so their signatures are not checked.
func checkRevocation(lists []*x509.RevocationList, chain []*x509.Certificate) error {
	for _, certificate := range chain {
		current := false
		for _, list := range lists {
			if !bytes.Equal(list.RawIssuer, certificate.RawIssuer) {
				continue
			}
			if slices.ContainsFunc(list.RevokedCertificateEntries, func(entry x509.RevocationListEntry) bool {
				return entry.SerialNumber.Cmp(certificate.SerialNumber) == 0
			}) {
				return relay.Misconfigured.Wrap(fmt.Errorf("the certificate %q is revoked by sslcrl or sslcrldir; give the server a new one",
					certificate.Subject))
			}
			current = current || list.NextUpdate.IsZero() || time.Now().Before(list.NextUpdate)
		}
		if !current {
			return relay.Misconfigured.Wrap(fmt.Errorf("sslcrl and sslcrldir have no current revocation list from %q; add one", certificate.Issuer))
		}
	}
	return nil
}
