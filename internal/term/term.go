// Package term lays reports out for a terminal or a pipe, and escapes the control characters in their text.
package term

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// Style is a colour or a weight.
type Style string

// The styles go by meaning, so that all commands use them alike.
const (
	Plain   Style = ""
	Heading Style = "1"
	Faint   Style = "2"
	Bad     Style = "31"
	Good    Style = "32"
	Warning Style = "33"
)

// Screen is what an output can show. Its zero value is a pipe.
type Screen struct {
	// Live is set if lines can be redrawn.
	Live, Colour bool
}

// Of says what a file can show. It honours NO_COLOR and TERM=dumb.
func Of(file *os.File) Screen {
	info, err := file.Stat()
	null, _ := os.Stat(os.DevNull)
	live := err == nil && info.Mode()&os.ModeCharDevice != 0 && !os.SameFile(info, null) && os.Getenv("TERM") != "dumb"
	return Screen{Live: live, Colour: live && os.Getenv("NO_COLOR") == ""}
}

// Paint escapes a text, and styles it if the screen has colour.
func (s Screen) Paint(style Style, text string) string {
	text = Printable(text)
	if !s.Colour || style == Plain || text == "" {
		return text
	}
	return "\x1b[" + string(style) + "m" + text + "\x1b[0m"
}

// Printable escapes control characters, which a terminal would act on. That includes line ends and tabs.
func Printable(text string) string {
	var escaped strings.Builder
	for _, char := range text {
		if unicode.IsPrint(char) {
			escaped.WriteRune(char)
		} else {
			escaped.WriteString(strings.Trim(strconv.QuoteRuneToASCII(char), "'"))
		}
	}
	return escaped.String()
}

// Size is in binary units, to two or three digits.
func Size(bytes int64) string {
	if bytes < 1024 {
		return fmt.Sprintf("%d B", bytes)
	}
	size, unit := float64(bytes)/1024, 0
	for ; size >= 1000 && unit < 3; unit++ {
		size /= 1024
	}
	if size < 10 {
		return fmt.Sprintf("%.1f %ciB", size, "KMGT"[unit])
	}
	return fmt.Sprintf("%.0f %ciB", size, "KMGT"[unit])
}

// Span gives a duration's two largest units.
func Span(d time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case d <= 0:
		return "0s"
	case d < time.Second:
		return fmt.Sprintf("%dms", d.Milliseconds())
	case d < time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < time.Hour:
		return fmt.Sprintf("%dm%02ds", d/time.Minute, d%time.Minute/time.Second)
	case d < day:
		return fmt.Sprintf("%dh%02dm", d/time.Hour, d%time.Hour/time.Minute)
	}
	return fmt.Sprintf("%dd%02dh", d/day, d%day/time.Hour)
}
