package outbox

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay"
	"github.com/relay/relay/internal/pgdb"
)

// ErrNotUTF8 is the defect of a row that has a character with no UTF-8 equivalent.
var ErrNotUTF8 = errors.New("its text cannot be read as UTF-8")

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
			converted, text = append(converted, text[0]), text[1:]
			continue
		}
		size := min(t.charSize(text[0]), len(text))
		char, err := t.convert(ctx, text[:size])
		if err != nil {
			return nil, err
		}
		if converted, text = append(converted, char...), text[size:]; char == nil {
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
	err := t.DB.Do(ctx, t.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT convert($1::bytea, $2, 'UTF8')", char, t.Encoding).Scan(&converted)
	})
	if err != nil && !pgdb.IsBadEncoding(err) {
		return nil, err
	}
	if t.known == nil {
		t.known = map[string][]byte{}
	}
	t.known[string(char)] = converted
	return converted, nil
}

// Transcode prepares for Decode the values of a Raw statement that follow its Lead.
func (s *Statement) Transcode(ctx context.Context, transcoder *Transcoder, values [][]byte) (err error) {
	for i := firstValue; i < len(values) && err == nil; i++ {
		if i != firstValue+payloadAt || !s.binary {
			values[i], err = transcoder.ToUTF8(ctx, values[i])
			s.notUTF8 = s.notUTF8 || !utf8.Valid(values[i])
		}
	}
	return err
}

// Transcoder returns one for the table's database.
func (t Table) Transcoder(db *pgdb.DB, timeout time.Duration) *Transcoder {
	return &Transcoder{DB: db, Timeout: timeout, Encoding: t.encoding}
}

// CopyValues keeps a row that a Querier passed to its visitor.
func CopyValues(values [][]byte) [][]byte {
	copied := make([][]byte, len(values))
	for i, value := range values {
		copied[i] = slices.Clone(value)
	}
	return copied
}

// DropBadText takes what is not UTF-8 out of an event that is to become a stub. The names that
// can be read stay, so that the stub holds back its own aggregate. An UPDATE may then repair the others.
func (c *Conversion) DropBadText(event *relay.Event) {
	for _, name := range [...]*string{&event.AggregateType, &event.AggregateID, &event.Type} {
		if !utf8.ValidString(*name) && (name != &event.AggregateID || c.kinds[AggregateID] != byteaKind) {
			*name = ""
		}
	}
	if !utf8.ValidString(event.ID) {
		event.ID = standInID(event)
	}
	event.Headers = slices.DeleteFunc(event.Headers, func(header relay.Header) bool { return !utf8.ValidString(header.Value) })
	event.AllHeaders = false
}
