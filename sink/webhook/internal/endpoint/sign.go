package endpoint

import (
	"bytes"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"slices"
	"strings"
)

// Key returns one versioned signature of a request's signed content.
type Key func(content []byte) string

// ParseKey quotes nothing of the secret in an error.
func ParseKey(secret string) (Key, error) {
	if text, asymmetric := strings.CutPrefix(secret, "whsk_"); asymmetric {
		return parsePrivateKey(text)
	}
	key, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(secret, "whsec_"))
	if err != nil || len(key) < 24 || len(key) > 64 {
		return nil, errors.New(`not "whsec_" and 24 to 64 bytes in base64; make one with: echo whsec_$(openssl rand -base64 32)`)
	}
	return func(content []byte) string {
		mac := hmac.New(sha256.New, key)
		mac.Write(content)
		return "v1," + base64.StdEncoding.EncodeToString(mac.Sum(nil))
	}, nil
}

// parsePrivateKey takes a seed, or a seed and then its public key.
func parsePrivateKey(text string) (Key, error) {
	raw, err := base64.StdEncoding.DecodeString(text)
	if err == nil && len(raw) >= ed25519.SeedSize {
		key := ed25519.NewKeyFromSeed(raw[:ed25519.SeedSize])
		if len(raw) == ed25519.SeedSize || bytes.Equal(key, raw) {
			return func(content []byte) string {
				return "v1a," + base64.StdEncoding.EncodeToString(ed25519.Sign(key, content))
			}, nil
		}
	}
	return nil, errors.New(`not "whsk_" and an Ed25519 private key of 32 or 64 bytes in base64`)
}

func sign(keys []Key, id, timestamp string, body []byte) string {
	content := slices.Concat([]byte(id+"."+timestamp+"."), body)
	signatures := make([]string, len(keys))
	for i, key := range keys {
		signatures[i] = key(content)
	}
	return strings.Join(signatures, " ")
}
