// Views are built from nodes and never from markup, so that any text stays text.

const svgTags = new Set(['svg', 'path', 'circle']);

// h('p.one.two', {title: 'optional'}, ...children) leaves out the children and attributes that are null or false.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const node = svgTags.has(tag) ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag);
  if (classes.length > 0) node.setAttribute('class', classes.join(' '));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (present(value)) node.setAttribute(name, value);
    }
  }
  node.append(...children.flat(Infinity).filter(present));
  return node;
}

const present = value => value != null && value !== false && value !== '';

// show changes only what differs, so that focus, scrolling and selected text survive an update.
// An element with a data-key is reused only for the same key, wherever that has moved to among its siblings.
export function show(parent, ...children) {
  patchChildren(parent, h('div', children));
}

const identity = node => `${node.nodeName} ${node.dataset?.key ?? ''}`;

function patchChildren(live, wanted) {
  const spare = new Map();
  for (const node of live.childNodes) {
    if (!spare.get(identity(node))?.push(node)) spare.set(identity(node), [node]);
  }
  const nodes = [...wanted.childNodes].map(node => {
    const reused = spare.get(identity(node))?.shift();
    if (reused) patch(reused, node);
    return reused ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  arrange(live, nodes);
}

// A browser takes the focus from a node that is moved, so arrange moves the other nodes around the focused one.
function arrange(parent, nodes) {
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(live, wanted) {
  if (live.isEqualNode(wanted)) return;
  if (live.nodeType === Node.TEXT_NODE) {
    live.data = wanted.data;
  } else {
    for (const name of live.getAttributeNames()) {
      if (!wanted.hasAttribute(name)) live.removeAttribute(name);
    }
    for (const {name, value} of wanted.attributes) {
      if (live.getAttribute(name) !== value) live.setAttribute(name, value);
    }
    patchChildren(live, wanted);
  }
}
