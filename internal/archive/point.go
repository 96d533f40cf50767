package archive

import (
	"bytes"
	"compress/zlib"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"strings"

	"github.com/relay/relay"
)

const (
	tokenPrefix = "pos:"
	// largestPosition is above any that fits on a command line.
	largestPosition = 16 << 20
)

// Token writes a position as one word that a shell leaves alone. It has a checksum.
func Token(position relay.Position) string {
	if position == "" {
		return ""
	}
	var packed bytes.Buffer
	writer := zlib.NewWriter(&packed)
	_, _ = writer.Write([]byte(position)) // Writing to a buffer cannot fail.
	_ = writer.Close()
	return tokenPrefix + base64.RawURLEncoding.EncodeToString(packed.Bytes())
}

var errDamagedToken = errors.New("the position is damaged; copy all of it from `relay checkpoint list --json`")

// ParseToken reverses Token. It returns no position and no error for a text that is not meant as one.
func ParseToken(text string) (relay.Position, error) {
	encoded, isToken := strings.CutPrefix(text, tokenPrefix)
	if !isToken {
		return "", nil
	}
	reader, err := zlib.NewReader(base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(encoded)))
	if err != nil {
		return "", errDamagedToken
	}
	position, err := io.ReadAll(io.LimitReader(reader, largestPosition))
	if err != nil || !json.Valid(position) || position[0] != '{' {
		return "", errDamagedToken
	}
	return relay.Position(position), nil
}
