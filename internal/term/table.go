package term

import (
	"strings"
	"unicode"

	"golang.org/x/text/width"
)

// Cell is a text that has not been escaped.
type Cell struct {
	Text  string
	Style Style
}

// Cells makes a row in one style.
func Cells(style Style, texts ...string) []Cell {
	cells := make([]Cell, len(texts))
	for i, text := range texts {
		cells[i] = Cell{text, style}
	}
	return cells
}

// Table aligns the rows' cells in columns. A row's last cell may be of any length. There is no final line end.
func (s Screen) Table(rows [][]Cell) string {
	var widths []int
	for _, row := range rows {
		for i := 0; i < len(row)-1; i++ {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], Width(row[i].Text))
		}
	}
	lines := make([]string, len(rows))
	for n, row := range rows {
		var line strings.Builder
		for i, cell := range row {
			line.WriteString(s.Paint(cell.Style, cell.Text))
			if i < len(row)-1 {
				line.WriteString(strings.Repeat(" ", widths[i]-Width(cell.Text)+2))
			}
		}
		lines[n] = strings.TrimRight(line.String(), " ")
	}
	return strings.Join(lines, "\n")
}

// Width is how many columns a text takes once it has been escaped.
func Width(text string) (count int) {
	for _, char := range Printable(text) {
		switch kind := width.LookupRune(char).Kind(); {
		case unicode.In(char, unicode.Mn, unicode.Me): // A combining mark takes no column.
		case kind == width.EastAsianWide, kind == width.EastAsianFullwidth:
			count += 2
		default:
			count++
		}
	}
	return count
}
