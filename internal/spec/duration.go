package spec

import (
	"errors"
	"regexp"
	"strings"
	"time"
)

var errDuration = errors.New("not a duration above zero; write one like 50ms, 10s, 1h30m or 7d, or leave the key out")

var daysPattern = regexp.MustCompile(`^([0-9]+(?:\.[0-9]+)?)d(.*)$`)

// ParseDuration is time.ParseDuration with days, for values above zero.
func ParseDuration(text string) (time.Duration, error) {
	const longest = 100 * 365 * 24 * time.Hour
	text = strings.ReplaceAll(text, " ", "")
	var days time.Duration
	if match := daysPattern.FindStringSubmatch(text); match != nil {
		hours, err := time.ParseDuration(match[1] + "h")
		if err != nil || hours > longest/24 {
			return 0, errDuration
		}
		days = 24 * hours
		text = "0s" + match[2]
	}
	rest, err := time.ParseDuration(text)
	if err != nil || rest > longest || days+rest <= 0 {
		return 0, errDuration
	}
	return days + rest, nil
}
