package postgres_test

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/internal/pgdb"
	"github.com/relay/relay/internal/testkit"
)

func tryConnecting(t *testing.T, url string) error {
	conn, err := pgdb.Connect(t.Context(), testkit.Must(pgdb.ParseURL(url))(t))
	if err != nil {
		return err
	}
	return conn.Close(t.Context())
}

// revocationList writes a list from the identity, which revokes the serial number.
func revocationList(t *testing.T, identity testbed.Certificate, serial *big.Int, expires time.Time) string {
	issuer := *identity.Pair.Leaf
	issuer.KeyUsage = x509.KeyUsageCRLSign
	list := testkit.Must(x509.CreateRevocationList(rand.Reader, &x509.RevocationList{
		Number: big.NewInt(1), ThisUpdate: expires.Add(-48 * time.Hour), NextUpdate: expires,
		RevokedCertificateEntries: []x509.RevocationListEntry{{SerialNumber: serial, RevocationTime: time.Now()}},
	}, &issuer, identity.Pair.PrivateKey.(crypto.Signer)))(t)
	path := filepath.Join(t.TempDir(), "0123abcd.r0")
	testkit.Check(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "X509 CRL", Bytes: list}), 0o600))
	return path
}

func TestLibpqParametersTakeEffect(t *testing.T) {
	t.Parallel()
	identity := testbed.NewCertificate(t)
	server := testbed.Own(testbed.StartSecuredPostgres(identity, "app"))(t)
	tomorrow, keys := time.Now().Add(24*time.Hour), filepath.Join(t.TempDir(), "keys")
	revoking := revocationList(t, identity, identity.Pair.Leaf.SerialNumber, tomorrow)
	// Each has a part of the error, or "" if it connects.
	for parameters, want := range map[string]string{
		"keepalives=1 keepalives_idle=30 keepalives_interval=5 keepalives_count=3 tcp_user_timeout=60000":         "",
		"keepalives=0 gssencmode=disable gsslib=gssapi gssdelegation=0 krbsrvname=postgres sslcompression=0":      "",
		"fallback_application_name=f load_balance_hosts=random client_encoding=auto requirepeer=nobody sslsni=0":  "",
		"ssl_min_protocol_version=TLSv1.3 channel_binding=require require_auth=scram-sha-256 sslcertmode=disable": "",
		"ssl_max_protocol_version=TLSv1.2 max_protocol_version=latest sslkeylogfile=" + keys:                      "",
		"host=db.invalid hostaddr=127.0.0.1 sslmode=verify-ca":                                                    "",
		"sslcrl=" + revocationList(t, identity, big.NewInt(1), tomorrow):                                          "",

		"host=db.invalid hostaddr=127.0.0.1":    "db.invalid",
		"require_auth=md5":                      "require_auth",
		"sslcertmode=require":                   "sslcertmode",
		"user=postgres channel_binding=require": "channel binding",
		"sslcrl=" + revoking:                    "is revoked",
		"sslcrldir=" + filepath.Dir(revoking):   "is revoked",
		"sslcrl=" + revocationList(t, identity, big.NewInt(1), time.Now().Add(-time.Hour)): "no current revocation list",
	} {
		err := tryConnecting(t, fmt.Sprintf("host=127.0.0.1 port=%d user=app password=%s dbname=postgres connect_timeout=60 sslmode=verify-full sslrootcert=%s %s",
			server.Port, testbed.Password, identity.CertFile, parameters))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", parameters, err)
		}
	}
	// TLS 1.3 logs other secrets than this.
	if logged := testkit.Must(os.ReadFile(keys))(t); !strings.HasPrefix(string(logged), "CLIENT_RANDOM") {
		t.Error("the connection did not use TLS 1.2")
	}
}

func TestSocketOfAnotherUserIsRefused(t *testing.T) {
	t.Parallel()
	directory := t.TempDir()
	listener := testkit.Must(net.Listen("unix", filepath.Join(directory, ".s.PGSQL.1")))(t)
	defer listener.Close()
	config, err := pgdb.ParseURL("port=1 user=app password=dummy requirepeer=somebody-else host=" + directory)
	if err == nil {
		_, err = pgdb.Connect(t.Context(), config)
	}
	if err == nil || !strings.Contains(err.Error(), "requirepeer") {
		t.Error(err)
	}
}
