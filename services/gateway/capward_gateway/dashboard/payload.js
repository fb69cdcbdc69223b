// A JSON value, with each violation of its schema under the line that it is about.

import { h } from "./dom.js";
import { icon } from "./icons.js";

const LINES = 300; // beyond these, only lines with a violation are shown
const LINE_CHARS = 500;

const escaped = (name) => name.replaceAll("~", "~0").replaceAll("/", "~1");

/** `{pointer, depth, name, text}` for each line. A closing bracket has no pointer.
 * With `tight`, a short list takes one line. */
function* linesOf(value, tight, pointer = "", depth = 0, name = "", comma = "") {
  const nested = value !== null && typeof value === "object" && !JSON.isRawJSON?.(value);
  const entries = nested ? Object.entries(value) : [];
  if (!entries.length) {
    yield { pointer, depth, name, text: JSON.stringify(value) + comma };
    return;
  }
  const list = Array.isArray(value);
  if (tight && list && value.length < 9 && value.every((each) => typeof each !== "object")) {
    yield {
      pointer,
      depth,
      name,
      text: `[${value.map((each) => JSON.stringify(each)).join(", ")}]${comma}`,
    };
    return;
  }
  yield { pointer, depth, name, text: list ? "[" : "{" };
  for (const [n, [key, inner]] of entries.entries()) {
    const label = list ? "" : `${JSON.stringify(key)}: `;
    yield* linesOf(
      inner,
      tight,
      `${pointer}/${escaped(key)}`,
      depth + 1,
      label,
      n + 1 < entries.length ? "," : "",
    );
  }
  yield { depth, name: "", text: (list ? "]" : "}") + comma };
}

const cut = (text) => (text.length > LINE_CHARS ? `${text.slice(0, LINE_CHARS)}…` : text);

export const violation = (each, depth = 0) =>
  h(
    "div.violation",
    { "--depth": depth },
    icon("bad"),
    h("span", h("code", `${each.path} (${each.rule})`), " ", each.message),
  );

function draw(value, violations, root) {
  const open = Map.groupBy(violations, (each) => root + (each.path === "$" ? "" : each.path));
  const rows = [];
  let skipping = false;
  for (const { pointer, depth, name, text } of linesOf(value, !violations.length)) {
    const faults = open.get(pointer) ?? [];
    open.delete(pointer);
    if (rows.length >= LINES && !faults.length) {
      if (!skipping) rows.push(h("div.line.faint", "…"));
      skipping = true;
      if (open.size) continue;
      break;
    }
    skipping = false;
    const line = { "--depth": depth, class: faults.length > 0 && "faulty" };
    rows.push(
      h("div.line", line, h("span.name", cut(name)), cut(text)),
      ...faults.map((each) => violation(each, depth)),
    );
  }
  return h(
    "div.json",
    { tabindex: 0 },
    [...open.values()].flat().map((each) => violation(each)),
    rows,
  );
}

const drawn = new WeakMap(); // a large value takes a while, and the page is drawn often

/** `root` is the pointer of the part that the schema judged. */
export function payload(value, violations = [], root = "") {
  if (value === null || typeof value !== "object") return draw(value, violations, root);
  if (!drawn.has(value)) drawn.set(value, draw(value, violations, root));
  return drawn.get(value);
}
