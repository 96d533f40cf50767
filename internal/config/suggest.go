package config

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

func listing(kind string, valid []string) string {
	return fmt.Sprintf("the %s are %s", kind, strings.Join(valid, ", "))
}

// suggest asks about the near words, and lists all the valid ones if none is near.
func suggest(near []string, kind string, valid []string) string {
	if len(near) == 0 {
		return listing(kind, valid)
	}
	quoted := make([]string, len(near))
	for i, word := range near {
		quoted[i] = strconv.Quote(word)
	}
	return "did you mean " + strings.Join(quoted, " or ") + "?"
}

var camelHump = regexp.MustCompile(`([a-z])([A-Z])`)

func splitWords(name string) []string {
	name = camelHump.ReplaceAllString(name, "${1}_$2")
	return strings.FieldsFunc(strings.ToLower(name), func(char rune) bool { return strings.ContainsRune("_-. ", char) })
}

// squash makes bootstrap.servers, bootstrap_servers and bootstrapServers the same.
func squash(name string) string { return strings.Join(splitWords(name), "") }

// fillers are words that people add to a name without changing what it means, as in table_name.
var fillers = []string{"name", "names", "list", "max", "ms", "seconds", "db", "outbox", "column", "aws", "kafka"}

// nearest returns the valid names that a wrong one is a likely slip for. A slip is a typo or two, a word left out, or a filler added.
func nearest(wrong string, valid []string) (near []string) {
	const longestCompared = 64
	if len(wrong) > longestCompared {
		return nil
	}
	words := splitWords(wrong)
	essential := strings.Join(slices.DeleteFunc(slices.Clone(words), func(word string) bool { return slices.Contains(fillers, word) }), "")
	allowedTypos := min(2, (len(squash(wrong))+2)/4)
	best := allowedTypos + 1
	for _, name := range valid {
		distance := editDistance(squash(wrong), squash(name))
		if distance > allowedTypos {
			if essential != squash(name) && (len(words) == 0 || !strings.Contains("_"+strings.Join(splitWords(name), "_")+"_", "_"+strings.Join(words, "_")+"_")) {
				continue
			}
			distance = allowedTypos + 1
		}
		if distance < best {
			best, near = distance, nil
		}
		if distance == best {
			near = append(near, name)
		}
	}
	return near
}

// editDistance counts a swap of two neighbours as one edit.
func editDistance(a, b string) int {
	rows := make([][]int, len(a)+1)
	for i := range rows {
		rows[i] = make([]int, len(b)+1)
		for j := range rows[i] {
			if i == 0 || j == 0 {
				rows[i][j] = i + j
				continue
			}
			replaced := rows[i-1][j-1]
			if a[i-1] != b[j-1] {
				replaced++
			}
			rows[i][j] = min(replaced, rows[i-1][j]+1, rows[i][j-1]+1)
			if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
				rows[i][j] = min(rows[i][j], rows[i-2][j-2]+1)
			}
		}
	}
	return rows[len(a)][len(b)]
}
