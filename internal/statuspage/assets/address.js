// The page's address holds the filter and the picked route, so that a reload or a link shows the same view.

export function readAddress() {
  const query = new URLSearchParams(location.search);
  return {text: query.get('filter') ?? '', troubled: query.has('problems'), picked: decode(location.hash.slice(1))};
}

export function writeAddress({text, troubled, picked}) {
  const url = new URL(location.href);
  for (const [name, value] of [['filter', text], ['problems', troubled && 'only']]) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  url.hash = encodeURI(picked);
  history.replaceState(null, '', url);
}

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // It has a stray percent sign.
  }
}
