package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/relay/relay/internal/testkit"
)

// Password is that of every user of a secured server.
const Password = "testbed-password"

// SecuredKafka is Apache Kafka with an authorizer that denies all that no ACL allows.
// The plain listener at Address is for the test itself, and may do anything.
type SecuredKafka struct {
	*Kafka
	// SASLAddress takes PLAIN and both kinds of SCRAM, over TLS. MutualAddress takes the
	// broker's own certificate from a client, who is then the user "CN=testbed".
	SASLAddress, MutualAddress string
}

const securitySettings = `authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required %[3]s;
listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
listener.name.ssl.ssl.client.auth=required
ssl.keystore.type=PEM
ssl.keystore.certificate.chain=%[1]s
ssl.keystore.key=%[2]s
ssl.truststore.type=PEM
ssl.truststore.certificates=%[1]s
`

// StartSecuredKafka starts a broker that knows the users, and allows them nothing yet.
func StartSecuredKafka(identity Certificate, users ...string) (*SecuredKafka, error) {
	certificate, certificateErr := os.ReadFile(identity.CertFile)
	key, keyErr := os.ReadFile(identity.KeyFile)
	if err := errors.Join(certificateErr, keyErr); err != nil {
		return nil, err
	}
	oneLine := func(pem []byte) string { return strings.ReplaceAll(string(pem), "\n", " ") }
	var plainUsers, formatting []string
	for _, user := range users {
		plainUsers = append(plainUsers, fmt.Sprintf("user_%s=%q", user, Password))
		for _, mechanism := range []string{"SCRAM-SHA-256", "SCRAM-SHA-512"} {
			formatting = append(formatting, "--add-scram", fmt.Sprintf("%s=[name=%s,password=%s]", mechanism, user, Password))
		}
	}
	k := &SecuredKafka{SASLAddress: Loopback(FreePort()), MutualAddress: Loopback(FreePort())}
	addListeners := strings.NewReplacer(
		"listeners=", fmt.Sprintf("listeners=SASL_SSL://%s,SSL://%s,", k.SASLAddress, k.MutualAddress),
		"protocol.map=", "protocol.map=SASL_SSL:SASL_SSL,SSL:SSL,")
	var err error
	k.Kafka, err = startKafka(frugalJava, func(settings string) string {
		return addListeners.Replace(settings) + fmt.Sprintf(securitySettings, oneLine(certificate), oneLine(key), strings.Join(plainUsers, " "))
	}, formatting...)
	return k, err
}

// Allow takes the resources and operations, and returns once the broker applies them to the user.
func (k *SecuredKafka) Allow(user string, acls *kadm.ACLBuilder) error {
	acls.Allow("User:" + user).AllowHosts("*")
	return testkit.Until(func() error {
		return k.Admin(func(ctx context.Context, admin *kadm.Client) error {
			if _, err := admin.CreateACLs(ctx, acls); err != nil {
				return err
			}
			results, err := admin.DescribeACLs(ctx, acls)
			for _, result := range results {
				if len(result.Described) == 0 {
					return errors.Join(errors.New("the broker lacks an ACL"), result.Err)
				}
			}
			return err
		})
	})
}
