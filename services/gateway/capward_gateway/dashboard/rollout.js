// From observing to enforcing: who would break, and the fix.

import { action } from "./actions.js";
import { load } from "./api.js";
import { h } from "./dom.js";
import { number, plural } from "./format.js";
import { live, sparingly } from "./live.js";
import {
  NONE,
  badge,
  callout,
  capped,
  card,
  code,
  empty,
  facts,
  heading,
  link,
  loaded,
  prose,
  table,
  tabs,
  when,
} from "./parts.js";
import { filter, search } from "./route.js";

const PHASES = [
  ["Observe", "Bad payloads only warn, and no worker is refused for its token."],
  ["Attest workers", "Workers need their token. Bad payloads still only warn."],
  ["Enforce", "Bad payloads are refused too, and workers must shake hands."],
];
const WINDOWS = new Map([
  ["1h", 3600],
  ["", 86400],
  ["7d", 7 * 86400],
]);
const ABOUT_TOPICS = ["unregistered_topic", "failing_payloads", "no_schema", "payloads_unchecked"];

export const phases = (current, described = false) =>
  h(
    "ol.phases",
    PHASES.map(([title, text], n) =>
      h(
        "li",
        { class: n < current && "reached", "aria-current": n + 1 === current && "step" },
        h("span", `Phase ${n + 1}${n + 1 === current ? " · now" : ""}`),
        h("strong", title),
        described && h("p", text),
      ),
    ),
  );

export const flags = (set) =>
  facts({
    Schemas: badge(set.schema_enforcement),
    Attestation: badge(set.worker_attestation),
    Handshake: set.worker_readiness_required ? "required" : "optional",
    Grandfathered: set.grandfathered?.length > 0 && plural(set.grandfathered.length, "worker"),
  });

const broken = (found) =>
  new Set(found.findings.filter((each) => each.breaks).map((each) => each.subject));

export function verdict(found, ...actions) {
  const names = [...broken(found)];
  if (names.length) {
    const more = names.length > 3 ? ` and ${number(names.length - 3)} more` : "";
    const title =
      found.phase < found.target
        ? `Phase ${found.target} is not safe yet`
        : "Something is being turned away";
    return callout(
      "warn",
      title,
      `It would break ${names.slice(0, 3).join(", ")}${more}.`,
      actions,
    );
  }
  if (found.phase >= found.target)
    return callout("good", `Phase ${found.phase} is in force`, "", actions);
  return callout(
    "good",
    `Phase ${found.target} is safe`,
    "Nothing in recent traffic would break.",
    actions,
  );
}

const COLUMNS = [
  [
    "Who",
    (each) => [
      link(ABOUT_TOPICS.includes(each.kind) ? "topics" : "workers", each.subject),
      h("div.faint", code(each.kind)),
    ],
  ],
  ["What", (each) => prose(each.message), "text"],
  [
    "The fix",
    (each) => (each.fix.startsWith("capward ") ? h("code.box", each.fix) : prose(each.fix)),
    "text",
  ],
  [
    "Seen",
    (each) =>
      each.count ? [plural(each.count, "time"), h("div.faint", when(each.last_seen))] : NONE,
    "number wide",
  ],
];

const findings = (list) =>
  capped(list, (some) => table(COLUMNS, some, (each) => `${each.kind} ${each.subject}`));

function moves(found, aim) {
  const advance = {
    question: `Move to phase ${found.target}?`,
    effect: `${PHASES[found.target - 1][1]} It applies at once, and you can go back.${found.safe ? "" : ` This will break ${number(broken(found).size)} of your workers and topics.`}`,
    request: ["POST", "/rollout/advance", JSON.stringify({ ...aim, force: !found.safe })],
    style: found.safe ? "primary" : "danger",
  };
  const back = {
    question: `Go back to phase ${found.phase - 1}?`,
    effect: "The flags return to what they were in that phase. Checks become looser at once.",
    request: ["POST", "/rollout/back", JSON.stringify({ phase: found.phase - 1 })],
  };
  return [
    found.phase > 1 && action(`Back to phase ${found.phase - 1}`, back),
    found.phase < found.target &&
      action(`${found.safe ? "Move to" : "Force"} phase ${found.target}`, advance),
  ];
}

export function rollout({ query }) {
  const aim = {
    phase: query.phase === "2" ? 2 : 3,
    grandfather: query.phase === "2" && Boolean(query.grandfather),
    window_seconds: WINDOWS.get(query.window) ?? WINDOWS.get(""),
  };
  const check = load(
    `/rollout${search(aim)}`,
    `${live.revision}.${Math.floor(live.surveys / 5)}`,
    sparingly(),
  );
  const keep = {
    type: "checkbox",
    checked: aim.grandfather,
    onchange: (e) => filter({ grandfather: e.target.checked ? "yes" : "" }),
  };
  return [
    heading(
      "Rollout",
      "Real traffic, judged by the rules of a stricter phase before you switch it on.",
    ),
    check.data && card("Phase", [phases(check.data.phase, true), flags(check.data.flags)]),
    h(
      "div.filters",
      tabs("phase", [
        ["2", "Preview phase 2"],
        ["", "Preview phase 3"],
      ]),
      tabs("window", [
        ["1h", "Last hour"],
        ["", "Day"],
        ["7d", "Week"],
      ]),
      aim.phase === 2 && h("label", h("input", keep), "Grandfather the workers seen so far"),
    ),
    loaded(check, (found) => {
      const [breaks, notes] = [true, false].map((wanted) =>
        found.findings.filter((each) => each.breaks === wanted),
      );
      return [
        verdict(found, moves(found, aim)),
        card(
          "Would break",
          breaks.length
            ? findings(breaks)
            : empty(
                "Nobody",
                "Only workers and jobs that the mesh has seen are judged, so let your usual traffic run first.",
              ),
        ),
        notes.length > 0 && card("Worth knowing", findings(notes)),
      ];
    }),
  ];
}
