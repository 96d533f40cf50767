package service

import (
	"encoding/json"
	"testing"
	"unicode/utf8"

	"github.com/aws/aws-sdk-go-v2/service/dynamodb/types"

	"github.com/relay/relay"
)

func FuzzScanKey(f *testing.F) {
	for _, seed := range []string{`{"pk":{"S":"a"},"sk":{"N":"1"}}`, `{"pk":{"B":"!"}}`, `{"pk":null}`, "["} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := parseKey(text); err != nil && !relay.GapOf(err).Sticky {
			t.Errorf("%q is no gap: %v", text, err)
		}
		encoded, _ := json.Marshal(map[string]map[string]string{"pk": {"S": text}})
		key, err := parseKey(string(encoded))
		if got, isText := key["pk"].(*types.AttributeValueMemberS); err != nil || !isText || utf8.ValidString(text) && got.Value != text {
			t.Errorf("%s reads as %+v: %v", encoded, key, err)
		}
	})
}
