package browser

import "fmt"

// eachText begins a script. It lists every visible text node with its element.
const eachText = `
	const texts = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
	while (walker.nextNode()) {
		const node = walker.currentNode;
		if (node.data.trim() && node.parentElement.checkVisibility()) texts.push([node, node.parentElement]);
	}
	const lineage = element => (element ? [...lineage(element.parentElement), element] : []);
`

// FaintTexts lists the visible texts and placeholders whose contrast is below 4.5:1, as WCAG 2 measures it.
func (b *Tab) FaintTexts() []string {
	b.t.Helper()
	return Eval[[]string](b, `(() => {`+eachText+`
		const canvas = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
		const paint = (colour, opacity) => {
			Object.assign(canvas, {fillStyle: colour, globalAlpha: opacity}).fillRect(0, 0, 1, 1);
		};
		const luminance = () => {
			const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(v => v / 255).map(v => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
			return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
		};
		return [
			...texts.map(([node, element]) => [node.data, element]),
			...[...document.querySelectorAll('[placeholder]')].filter(e => e.checkVisibility()).map(e => [e.placeholder, e, '::placeholder']),
		].flatMap(([text, element, pseudo]) => {
			let opacity = 1;
			paint('white', 1);
			for (const style of lineage(element).map(e => getComputedStyle(e))) paint(style.backgroundColor, opacity *= style.opacity);
			const behind = luminance();
			paint(getComputedStyle(element, pseudo).color, opacity);
			const ratio = Math.max(behind / luminance(), luminance() / behind);
			return ratio < 4.5 ? [text + ' at ' + ratio.toFixed(2)] : [];
		});
	})()`)
}

// CutTexts lists the visible texts, in the elements that match, of which an enclosing element hides a part.
func (b *Tab) CutTexts(selector string) []string {
	b.t.Helper()
	return Eval[[]string](b, fmt.Sprintf(`(() => {%s
		return texts.filter(([node, element]) => {
			if (!element.closest(%q)) return false;
			const range = new Range();
			range.selectNode(node);
			const text = range.getBoundingClientRect();
			return lineage(element).filter(e => getComputedStyle(e).overflow !== 'visible').map(e => e.getBoundingClientRect())
				.some(box => text.right > box.right + 1 || text.bottom > box.bottom + 1);
		}).map(([node]) => node.data);
	})()`, eachText, selector))
}
