package testbed

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"time"
)

// OAuthKafka is Apache Kafka that takes OAUTHBEARER at OAuthAddress, with the tokens of a TokenServer. It requires the
// scope "kafka", and closes a connection that has not logged in again by the time its token expires.
type OAuthKafka struct {
	*Kafka
	OAuthAddress string
}

const oauthSettings = `sasl.enabled.mechanisms=OAUTHBEARER
connections.max.reauth.ms=3600000
listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="kafka";
`

// StartOAuthKafka starts a broker that checks a token's claims, and takes it without a signature.
func StartOAuthKafka() (*OAuthKafka, error) {
	k := &OAuthKafka{OAuthAddress: Loopback(FreePort())}
	addListener := strings.NewReplacer(
		"listeners=", "listeners=SASL_PLAINTEXT://"+k.OAuthAddress+",",
		"protocol.map=", "protocol.map=SASL_PLAINTEXT:SASL_PLAINTEXT,")
	var err error
	k.Kafka, err = startKafka(frugalJava, func(settings string) string { return addListener.Replace(settings) + oauthSettings })
	return k, err
}

// TokenPrefix begins every token of a TokenServer.
var TokenPrefix = base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`))

// TokenServer issues unsigned JWTs to the OAuth client "relay", whose secret is Password.
type TokenServer struct {
	*httptest.Server
	// Issued counts the tokens.
	Issued atomic.Int32
	// FailWith, unless it is 0, is the HTTP status of every reply.
	FailWith atomic.Int32
}

// StartTokenServer issues tokens that last for life, which is in whole seconds.
func StartTokenServer(life time.Duration) *TokenServer {
	s := &TokenServer{}
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		client, secret, _ := r.BasicAuth()
		status := int(s.FailWith.Load())
		if status == 0 && (client != "relay" || secret != Password || r.PostFormValue("grant_type") != "client_credentials") {
			status = http.StatusUnauthorized
		}
		if status != 0 {
			w.WriteHeader(status)
			// Some servers quote the secret that they refuse.
			fmt.Fprintf(w, `{"error":"invalid_client","error_description":%q}`, secret+r.PostFormValue("client_secret"))
			return
		}
		claims := fmt.Appendf(nil, `{"sub":"relay","jti":"%d","scope":%q,"exp":%.3f}`,
			s.Issued.Add(1), r.PostFormValue("scope"), float64(time.Now().Add(life).UnixMilli())/1000)
		fmt.Fprintf(w, `{"access_token":"%s.%s.","token_type":"Bearer","expires_in":%d}`, TokenPrefix, base64.RawURLEncoding.EncodeToString(claims), int(life.Seconds()))
	}))
	return s
}
