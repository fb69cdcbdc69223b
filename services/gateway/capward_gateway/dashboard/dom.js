// Views return trees made by `h`, and `render` brings the page in line with them. Elements are
// kept, and with them focus, selection and scrolling. A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
// Characters that would hide, or reorder, the text around them.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;

const visible = (text) =>
  text.replace(UNSEEN, (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** `h("a.big", {href}, ...children)`. The properties are optional; false and null are left out. */
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  const given = rest[0]?.constructor === Object ? rest.shift() : {};
  const props = { ...given, class: [...classes, given.class].filter(Boolean).join(" ") || null };
  const children = rest
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Tree ? child : visible(String(child))));
  return new Tree(tag, props, children);
}

class Tree {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

const drawn = new WeakMap(); // each node's place among its siblings, and its last properties

export function render(parent, trees) {
  const old = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.place, node]));
  const seen = new Map();
  const nodes = trees.map((tree) => {
    const kind = tree.tag ? `${tree.tag}:${tree.props.key ?? ""}` : "";
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    const place = `${seen.get(kind)}:${kind}`;
    const node = old.get(place) ?? create(parent, tree);
    old.delete(place);
    if (tree.tag) {
      render(node, tree.children);
      update(node, drawn.get(node)?.props ?? {}, tree.props);
    } else if (node.data !== tree) node.data = tree;
    drawn.set(node, { place, props: tree.props });
    return node;
  });
  for (const node of old.values()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(parent, { tag }) {
  if (!tag) return document.createTextNode("");
  const drawing = tag === "svg" || parent.namespaceURI === SVG;
  return drawing ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(node, before, props) {
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (name === "key" || value === before[name]) continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (name.startsWith("--")) node.style.setProperty(name, value ?? "");
    else if (name === "value" || name === "checked") {
      if (node[name] !== value) node[name] = value ?? "";
    } else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
}

let paint = () => {};
let due = false;

export function onRedraw(painter) {
  paint = painter;
}

/** Draw the page again, once for any number of calls before the next frame. */
export function redraw() {
  if (due) return;
  due = true;
  requestAnimationFrame(() => {
    due = false;
    paint();
  });
}
