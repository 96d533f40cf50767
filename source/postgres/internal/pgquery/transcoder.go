package pgquery

import (
	"context"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/relay/relay/internal/pgdb"
)

// CanFailToConvert reports whether a database of this encoding can hold text that Postgres refuses to send as UTF-8.
func CanFailToConvert(encoding string) bool { return encoding != "UTF8" && encoding != "LATIN1" }

// Transcoder converts text from the database's encoding to UTF-8. When Postgres does that itself, one bad
// character fails a whole query or stream. A Transcoder asks Postgres about each character once.
type Transcoder struct {
	DB      *pgdb.DB
	Timeout time.Duration
	// Encoding is the database's server_encoding.
	Encoding string

	// known has nil for a character that UTF-8 lacks.
	known map[string][]byte
}

// ToUTF8 puts a byte that is invalid in UTF-8 for each character that it cannot convert. The result may be the text itself.
func (t *Transcoder) ToUTF8(ctx context.Context, text []byte) ([]byte, error) {
	if t.Encoding == "SQL_ASCII" || t.Encoding == "UTF8" || !slices.ContainsFunc(text, func(b byte) bool { return b >= utf8.RuneSelf }) {
		return text, nil
	}
	converted := make([]byte, 0, len(text)+len(text)/2)
	for len(text) > 0 {
		if text[0] < utf8.RuneSelf {
			converted = append(converted, text[0])
			text = text[1:]
			continue
		}
		size := min(t.charSize(text[0]), len(text))
		char, err := t.convert(ctx, text[:size])
		if err != nil {
			return nil, err
		}
		converted = append(converted, char...)
		text = text[size:]
		if char == nil {
			converted = append(converted, 0xff)
		}
	}
	return converted, nil
}

// charSize takes the first byte of a character that is not ASCII. Of the server encodings, only the EUC ones have several bytes.
func (t *Transcoder) charSize(first byte) int {
	switch {
	case !strings.HasPrefix(t.Encoding, "EUC"):
		return 1
	case first == 0x8e && t.Encoding == "EUC_TW":
		return 4
	case first == 0x8f:
		return 3
	}
	return 2
}

func (t *Transcoder) convert(ctx context.Context, char []byte) ([]byte, error) {
	if converted, known := t.known[string(char)]; known {
		return converted, nil
	}
	var converted []byte
	err := Session{t.DB, t.Timeout}.QueryRow(ctx, "SELECT convert($1::bytea, $2, 'UTF8')", char, t.Encoding).Scan(&converted)
	if err != nil && !pgdb.IsBadEncoding(err) {
		return nil, err
	}
	if t.known == nil {
		t.known = map[string][]byte{}
	}
	t.known[string(char)] = converted
	return converted, nil
}
