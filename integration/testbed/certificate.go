package testbed

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/relay/relay/internal/testkit"
)

// Certificate is a self-signed identity for 127.0.0.1, good for a server or a client.
type Certificate struct {
	CertFile, KeyFile string
	Pair              tls.Certificate
	// Roots trusts only this certificate.
	Roots *x509.CertPool
}

// NewCertificate writes a new identity into the test's folder.
func NewCertificate(t testing.TB) Certificate {
	t.Helper()
	// Kafka reads no Ed25519 key, and no certificate without a name.
	private := testkit.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "testbed"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: true, BasicConstraintsValid: true,
	}
	dir := t.TempDir()
	write := func(name, kind string, content []byte) string {
		path := filepath.Join(dir, name)
		testkit.Check(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: content}), 0o600))
		return path
	}
	certificate := Certificate{
		CertFile: write("cert.pem", "CERTIFICATE", testkit.Must(x509.CreateCertificate(rand.Reader, template, template, private.Public(), private))(t)),
		KeyFile:  write("key.pem", "PRIVATE KEY", testkit.Must(x509.MarshalPKCS8PrivateKey(private))(t)),
		Roots:    x509.NewCertPool(),
	}
	certificate.Pair = testkit.Must(tls.LoadX509KeyPair(certificate.CertFile, certificate.KeyFile))(t)
	certificate.Roots.AddCert(certificate.Pair.Leaf)
	return certificate
}
