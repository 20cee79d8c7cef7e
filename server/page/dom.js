// Describing elements, and bringing the page into line with a description.

const SVG_TAGS = new Set(["svg", "g", "rect", "line", "title"]);

export const byId = id => document.getElementById(id);

/** A string becomes text, never markup. A child that is not there (false, null, "") is left out. */
export function element(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.filter(Boolean));
  return node;
}

export const small = text => element("small", {}, text);
export const stateLabel = state => element("span", {class: `state ${state}`}, state);

/** Changes only what differs, so that a selection, the focus and open details all stay. */
export function draw(id, ...children) {
  patchChildren(byId(id), element("div", {}, ...children));
}

function patch(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const {name, value} of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  node.onclick = wanted.onclick;
  node.ontoggle = wanted.ontoggle;
  patchChildren(node, wanted);
  return node;
}

function patchChildren(parent, wanted) {
  const unused = Map.groupBy(parent.childNodes, identity);
  const children = [...wanted.childNodes].map(child => {
    const match = unused.get(identity(child))?.shift();
    return match ? patch(match, child) : child;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const child of children) {
    // A node that moves loses its selection and focus, so the others move around it.
    while (child !== next && child.parentNode === parent && isInUse(child)) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Siblings of one tag are told apart by `data-key`, or else by their order. */
const identity = node => `${node.nodeName} ${node.dataset?.key ?? ""}`;

const isInUse = node => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
