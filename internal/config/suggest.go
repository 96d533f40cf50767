package config

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hbollon/go-edlib"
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

// nearest returns the valid names that a wrong one most likely stands for. It allows a typo or two, a word left out, or a filler added.
func nearest(wrong string, valid []string) (near []string) {
	const longestCompared = 64
	if len(wrong) > longestCompared {
		return nil
	}
	allowedTypos := min(2, (len(squash(wrong))+2)/4)
	best := allowedTypos + 1
	for _, name := range valid {
		distance := edlib.OSADamerauLevenshteinDistance(squash(wrong), squash(name)) // A swap of two neighbours is one typo.
		if distance > allowedTypos {
			if !addsFillers(wrong, name) && !omitsWords(wrong, name) {
				continue
			}
			distance = allowedTypos + 1
		}
		if distance < best {
			best = distance
			near = nil
		}
		if distance == best {
			near = append(near, name)
		}
	}
	return near
}

// addsFillers is true of table_name for table.
func addsFillers(wrong, name string) bool {
	words := slices.DeleteFunc(splitWords(wrong), func(word string) bool { return slices.Contains(fillers, word) })
	return strings.Join(words, "") == squash(name)
}

// omitsWords is true of queue for queue_url.
func omitsWords(wrong, name string) bool {
	delimited := func(text string) string { return "_" + strings.Join(splitWords(text), "_") + "_" }
	return squash(wrong) != "" && strings.Contains(delimited(name), delimited(wrong))
}
