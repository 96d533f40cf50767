package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/relay/relay/integration/testbed"
	"github.com/relay/relay/integration/testbed/fakerds"
	"github.com/relay/relay/internal/testkit"
)

func TestIAMTokensOutlastTheirExpiry(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"postgres-poll", "postgres-wal"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			server, identity := testbed.SharedPostgres(t), testbed.NewCertificate(t)
			rds := testbed.Own(fakerds.Start(testbed.Loopback(server.Port), "eu-west-3", identity.Pair))(t)
			d := newDeployment(t, server)
			source := fmt.Sprintf("type: %s, auth: aws-iam, url: 'postgres://postgres@%s/%s?sslmode=verify-full&sslrootcert=%s', region: ",
				kind, rds.Address, d.Name, identity.CertFile)

			d.configure(source+"eu-west-1", printed)
			testkit.Check(t, contains(d.expect(1, "init").Log(), "rds-db:connect"))
			d.configure(source+"eu-west-3", printed)
			d.expect(0, "init")
			rds.Refusals.Store(0)
			committed := d.insert("a1")
			daemon := d.daemon()
			daemon.await(func() error { return contains(daemon.Output(), committed[0].ID) })
			if refusals := rds.Refusals.Load(); refusals > 0 {
				t.Errorf("%d tokens were refused", refusals)
			}

			if kind == "postgres-wal" {
				rds.RefuseReplication.Store(true)
				rds.ExpireTokens()
				daemon.awaitReadiness(http.StatusServiceUnavailable, "halted")
				daemon.awaitLog("rds.iam_auth_for_replication")
				rds.RefuseReplication.Store(false)
			} else {
				rds.ExpireTokens()
			}
			committed = append(committed, d.insert("a2")...)
			daemon.await(func() error { return contains(daemon.Output(), committed[1].ID) })
			daemon.stopCleanly()
			d.judge(committed, testkit.Must(testbed.EnvelopeMessages(daemon.Output()))(t))
			if strings.Contains(daemon.Log(), "X-Amz") {
				t.Error("a token is in the log")
			}
		})
	}
}
