package main

import (
	"fmt"
	"os"
	"strings"
)

type bar struct {
	name  string
	value float64
}

type panel struct {
	title, format string
	bars          []bar
}

// drawChart sets relay beside Debezium at its best for each measure.
func (r *rig) drawChart(path string) error {
	panels := []panel{
		{title: "Thousand events a second", format: "%.0f"}, {title: "CPU seconds per million events", format: "%.1f"},
		{title: "Peak memory, MiB", format: "%.0f"}, {title: "Median latency at 1,000 a second, ms", format: "%.1f"},
	}
	for _, s := range r.rates {
		if s.name == relayPolling || s.name == relayStreaming || s.name == debeziumForRate.name {
			for i, value := range []float64{s.rate.median() / 1000, s.cpuPerMillion.median(), s.peakMiB.median()} {
				panels[i].bars = append(panels[i].bars, bar{s.name, value})
			}
		}
	}
	for _, l := range r.latencies {
		if l.name == relayPolling || l.name == relayStreaming || l.name == debeziumForLatency.name {
			panels[3].bars = append(panels[3].bars, bar{l.name, l.p50.median()})
		}
	}
	var svg strings.Builder
	svg.WriteString(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 270" font-family="system-ui, sans-serif" font-size="13" fill="#1f2933">` + "\n")
	svg.WriteString(`<rect width="880" height="270" rx="8" fill="#fff"/>` + "\n")
	for i, p := range panels {
		p.draw(&svg, 20+i%2*430, 30+i/2*130)
	}
	svg.WriteString("</svg>\n")
	return os.WriteFile(path, []byte(svg.String()), 0o644)
}

func (p panel) draw(svg *strings.Builder, left, top int) {
	const labelWidth, longest, rowHeight = 120, 240, 28
	greatest := 0.0
	for _, b := range p.bars {
		greatest = max(greatest, b.value)
	}
	fmt.Fprintf(svg, `<text x="%d" y="%d" font-weight="600" font-size="14">%s</text>`+"\n", left, top, p.title)
	for row, b := range p.bars {
		name, colour, y, length := b.name, "#2563eb", top+14+row*rowHeight, int(longest*b.value/greatest)
		if strings.HasPrefix(name, "Debezium") {
			name, colour = "Debezium, tuned", "#9aa5b1"
		}
		fmt.Fprintf(svg, `<text x="%d" y="%d">%s</text><rect x="%d" y="%d" width="%d" height="20" rx="2" fill="%s"/><text x="%d" y="%[2]d">%[9]s</text>`+"\n",
			left, y+15, name, left+labelWidth, y, length, colour, left+labelWidth+length+6, fmt.Sprintf(p.format, b.value))
	}
}
