package browser

import (
	"bytes"
	"cmp"
	"image"
	"image/color"
	"image/draw"
	"image/png"
	"maps"
	"os"
	"slices"

	"github.com/chromedp/chromedp"

	"github.com/relay/relay/internal/testkit"
)

// Screenshot writes the whole page as a PNG of 256 colours, which is small enough to commit.
func (b *Tab) Screenshot(path string) {
	b.t.Helper()
	full := testkit.Must(png.Decode(bytes.NewReader(run(b, chromedp.FullScreenshot(100)))))(b.t)
	small := image.NewPaletted(full.Bounds(), paletteOf(full))
	draw.Draw(small, small.Rect, full, image.Point{}, draw.Src)
	var encoded bytes.Buffer
	testkit.Check(b.t, (&png.Encoder{CompressionLevel: png.BestCompression}).Encode(&encoded, small))
	testkit.Check(b.t, os.WriteFile(path, encoded.Bytes(), 0o644))
}

// paletteOf takes the commonest colours. After the flat ones, it passes over any that is close to one it has.
func paletteOf(picture image.Image) (palette color.Palette) {
	counts := map[color.RGBA]int{}
	for y := range picture.Bounds().Dy() {
		for x := range picture.Bounds().Dx() {
			counts[color.RGBAModel.Convert(picture.At(x, y)).(color.RGBA)]++
		}
	}
	const flat, most = 24, 256
	taken := map[[3]uint8]bool{}
	for _, c := range slices.SortedFunc(maps.Keys(counts), func(a, b color.RGBA) int { return cmp.Compare(counts[b], counts[a]) }) {
		if cell := [3]uint8{c.R >> 4, c.G >> 4, c.B >> 4}; len(palette) < flat || len(palette) < most && !taken[cell] {
			palette, taken[cell] = append(palette, c), true
		}
	}
	return palette
}
