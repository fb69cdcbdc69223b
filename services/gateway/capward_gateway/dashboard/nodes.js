// Nodes: where each placement policy allows work, and whether each declaration is applied.

import { load } from "./api.js";
import { h } from "./dom.js";
import { simulated } from "./evidence.js";
import { plural } from "./format.js";
import { live } from "./live.js";
import {
  NONE,
  badge,
  callout,
  capped,
  card,
  code,
  empty,
  field,
  heading,
  loaded,
  matches,
  noMatch,
  reasons,
  table,
  tabs,
  when,
} from "./parts.js";

const VERDICT_COLUMNS = [
  [
    "Node",
    ({ node, evidence }) => [
      h("strong", node),
      h("div.faint", evidence?.devices?.length > 0 && plural(evidence.devices.length, "device")),
    ],
  ],
  ["Policy", ({ decision }) => code(decision?.policy), "state"],
  [
    "Verdict",
    ({ decision, evidence }) => [
      decision ? badge(decision.verdict) : badge("no policy"),
      simulated(decision?.profile, evidence?.source),
    ],
  ],
  ["Why", ({ decision }) => (decision?.reasons.length ? reasons(decision.reasons) : NONE), "text"],
  [
    "Evidence",
    ({ evidence }) => [code(evidence?.source), h("div.faint", when(evidence?.observed_at))],
    "number wide",
  ],
];

const DECLARATION_COLUMNS = [
  ["Node", (each) => h("strong", each.node)],
  ["State", (each) => badge(each.state)],
  ["Serial", (each) => `${each.serial} pushed, ${each.applied_serial ?? "none"} applied`, "state"],
  [
    "Report",
    (each) =>
      each.message || each.resource
        ? [each.resource && [code(each.resource), " "], each.message]
        : NONE,
    "text",
  ],
  ["Pushed", (each) => [when(each.pushed_at), h("div.faint", code(each.pushed_by))], "number wide"],
  ["Reported", (each) => when(each.reported_at), "number wide"],
];

const NO_EVIDENCE = () =>
  empty(
    "No node has reported",
    "Add a policy with `capward placement add`, and run `capward placement collect` on each node.",
  );
const NO_DECLARATIONS = () =>
  empty("No declarations", "Store one for a node with `capward node push NODE`.");

const listed = (entry, nothing, draw) =>
  loaded(entry, (data) => (data.items.length ? draw(data.items) : nothing()));

export function nodes({ query }) {
  const [placement, declared] = ["/placement/nodes", "/nodes"].map((path) =>
    load(path, live.surveys, { gap: 5000 }),
  );
  const { mode, profile } = placement.data ?? {};
  const rows = (columns, items, keyOf) =>
    items.length ? capped(items, (some) => table(columns, some, keyOf)) : noMatch("nodes");
  const verdicts = (items) => {
    const all = items.flatMap((item) =>
      (item.decisions.length ? item.decisions : [null]).map((decision) => ({ ...item, decision })),
    );
    const shown = all.filter(
      ({ node, decision }) =>
        (!query.verdict || decision?.verdict === query.verdict) &&
        matches(query.q, node, decision?.policy),
    );
    return rows(VERDICT_COLUMNS, shown, ({ node, decision }) => `${node} ${decision?.policy}`);
  };
  const declarations = (items) =>
    rows(
      DECLARATION_COLUMNS,
      items.filter((each) => matches(query.q, each.node, each.state)),
      (each) => each.node,
    );
  return [
    heading("Nodes", "Where each policy allows work to run, and whether each node is as declared."),
    profile === "lab-simulated" &&
      callout(
        "warn",
        "The profile is lab-simulated",
        "Simulated evidence counts here. These verdicts prove nothing about real hardware.",
      ),
    h(
      "div.filters",
      tabs("verdict", [
        ["", "all"],
        ...["allow", "deny", "indeterminate"].map((name) => [name, name]),
      ]),
      field("q", "Search nodes"),
    ),
    card(
      "Placement",
      listed(placement, NO_EVIDENCE, verdicts),
      mode && [
        h(
          "span.faint",
          mode === "observe"
            ? "verdicts are recorded, and stop nothing"
            : "only allow lets work through",
        ),
        badge(mode),
      ],
    ),
    card("Declarations", listed(declared, NO_DECLARATIONS, declarations)),
  ];
}
