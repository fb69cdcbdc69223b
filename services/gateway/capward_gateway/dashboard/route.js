// The address holds the view and its filters: #/VIEW/ID?name=value

import { redraw } from "./dom.js";

export function here() {
  const [, view, id, query] = /^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { view, id: decoded(id), query: Object.fromEntries(new URLSearchParams(query)) };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** `?name=value` for the values that are set, or nothing. */
export function search(query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const to = (view, id = "", query = {}) =>
  `#/${view}${id === "" ? "" : `/${encodeURIComponent(id)}`}${search(query)}`;

/** This address with other filters, back on the first page. */
export function toFiltered(changes) {
  const { view, id, query } = here();
  return to(view, id, { ...query, cursor: "", ...changes });
}

/** The same without an entry in the history, as for each letter that is typed. */
export function filter(changes) {
  history.replaceState(null, "", toFiltered(changes));
  redraw();
}
