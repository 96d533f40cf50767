package format

import (
	"fmt"
	"hash/crc32"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"

	"github.com/relay/relay"
)

// longestSlug leaves room for the rest of a template in the 249 bytes of a Kafka topic's name.
const longestSlug = 200

// slug makes a value fit for a name. It keeps a value that is fit already, so adding the filter moves no event that was being delivered.
// Where it has to drop letters, it appends a checksum, so that different values still get different names.
func slug(value string) string {
	if value != "" && len(value) <= longestSlug && !strings.ContainsFunc(value, isNotNameChar) {
		return value
	}
	withoutAccents := strings.Map(dropAccent, norm.NFKD.String(value))
	words := strings.FieldsFunc(withoutAccents, isNotNameChar)
	name := strings.Join(words, "-")
	if name != "" && len(name) <= longestSlug && !strings.ContainsFunc(withoutAccents, isForeignLetter) {
		return name
	}
	checksum := fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(value)))
	if name == "" {
		return checksum
	}
	return name[:min(len(name), longestSlug-len(checksum)-1)] + "-" + checksum
}

func isNotNameChar(char rune) bool { return !IsNameChar(char) }

func isForeignLetter(char rune) bool {
	return char > unicode.MaxASCII && !unicode.IsSpace(char) && !unicode.IsPunct(char)
}

func dropAccent(char rune) rune {
	if unicode.Is(unicode.Mn, char) {
		return -1
	}
	return char
}

// SlugAdvice is the end of an error about the event's destination. It names the
// placeholders that the slug filter would change, and is empty if there are none.
func (t Template) SlugAdvice(event *relay.Event) string {
	var placeholders []string
	for _, part := range t {
		if value, found := part.value(event); found && part.placeholder != "" && slug(value) != value {
			placeholders = append(placeholders, "{"+part.placeholder+"|slug}")
		}
	}
	if len(placeholders) == 0 {
		return ""
	}
	return "; write " + strings.Join(placeholders, " and ") + " in the template to make the value fit"
}
