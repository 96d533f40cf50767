package term

import (
	"fmt"
	"io"
	"strings"
	"time"
)

// Bar shows progress on one line of a terminal, and on a new line every ten seconds in a pipe.
type Bar struct {
	Screen Screen
	Output io.Writer

	// began is when the present stage was first shown, and beganAt is its fraction then.
	began   time.Time
	beganAt float64
	drawn   time.Time
	// onScreen is set once there is a line for Clear to erase.
	onScreen bool
}

// Show may be called often. A fraction of 0 draws no bar, and one that falls begins a new stage.
func (b *Bar) Show(fraction float64, text string) {
	const width = 24
	now := time.Now()
	if b.began.IsZero() || fraction < b.beganAt {
		b.began = now
		b.beganAt = fraction
	}
	if b.drawn.IsZero() {
		b.drawn = now
	}
	if now.Sub(b.drawn) < b.interval() {
		return
	}
	b.drawn = now
	text = Printable(text)
	if elapsed := now.Sub(b.began); fraction > b.beganAt && fraction < 1 && elapsed > time.Second {
		leftOverDone := min(1e6, (1-fraction)/(fraction-b.beganAt))
		text += ", " + Span(max(time.Second, time.Duration(float64(elapsed)*leftOverDone))) + " left"
	}
	if fraction > 0 {
		text = fmt.Sprintf("%3.0f%%  %s", 100*fraction, text)
	}
	if !b.Screen.Live {
		fmt.Fprintln(b.Output, strings.TrimSpace(text))
		return
	}
	if fraction > 0 {
		done := int(fraction * width)
		text = b.Screen.Paint(Good, strings.Repeat("█", done)) + b.Screen.Paint(Faint, strings.Repeat("░", width-done)) + " " + text
	}
	// The cursor goes back to the start, so that a log line takes the bar's place.
	b.onScreen = true
	fmt.Fprint(b.Output, "\x1b[2K"+text+"\r")
}

func (b *Bar) interval() time.Duration {
	if b.Screen.Live {
		return 90 * time.Millisecond
	}
	return 10 * time.Second
}

// Clear leaves the line empty.
func (b *Bar) Clear() {
	if b.onScreen {
		fmt.Fprint(b.Output, "\x1b[2K")
	}
}
