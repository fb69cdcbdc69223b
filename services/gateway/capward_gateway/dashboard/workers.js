// The fleet. Only the visible rows are in the page, so a large fleet is no slower.

import { action } from "./actions.js";
import { load, segment } from "./api.js";
import { h, redraw } from "./dom.js";
import { records } from "./evidence.js";
import { number } from "./format.js";
import { icon } from "./icons.js";
import { census, fromFleet, live } from "./live.js";
import {
  LOADING,
  NONE,
  badge,
  callout,
  card,
  cells,
  chips,
  choice,
  code,
  crumb,
  empty,
  facts,
  field,
  headRow,
  heading,
  link,
  loaded,
  meter,
  noMatch,
  obstacles,
  reasons,
  table,
  tabs,
  when,
} from "./parts.js";
import { search, to } from "./route.js";

const ROW_PX = 44; // as in views.css
const SPARE_ROWS = 10;
const STANDINGS = ["refused", "barred", "flagged", "unattested", "attested", "offline"];

const standingOf = (worker) => (worker.online ? worker.standing : "offline");

/** Whether a topic fits an entry of an allow-list, which may have NATS wildcards. */
function fits(pattern, topic) {
  const [wanted, parts] = [pattern.split("."), topic.split(".")];
  const open = wanted.at(-1) === ">";
  if (open ? parts.length < wanted.length : parts.length !== wanted.length) return false;
  return wanted.every((part, n) => part === "*" || part === ">" || part === parts[n]);
}

const claim = (name, granted) =>
  granted
    ? h("span.chip", name)
    : h(
        "span.chip.bad",
        { title: "Not allowed" },
        icon("bad"),
        name,
        h("span.unseen", " (not allowed)"),
      );

const claimedPool = ({ pool, allowed }) => claim(pool, !allowed || allowed.pools.includes(pool));

const claimedTopics = ({ ready_topics, allowed }, most) => {
  const granted = (name) => !allowed || allowed.topics.some((pattern) => fits(pattern, name));
  const names = ready_topics.toSorted((a, b) => granted(a) - granted(b));
  return [
    names.slice(0, most).map((name) => claim(name, granted(name))),
    names.length > most && h("span.faint", `+${names.length - most}`),
  ];
};

const marks = (worker) => [
  badge(standingOf(worker)),
  worker.draining && worker.online && badge("draining"),
  worker.duplicated && badge("duplicated"),
];

function grant({ allowed }) {
  if (!allowed) return h("span.faint", "no credential");
  return allowed.revoked
    ? h("span.faint", "revoked")
    : chips([...allowed.pools, ...allowed.topics], 2);
}

const COLUMNS = [
  ["Worker", (worker) => link("workers", worker.worker_id), "name"],
  [
    "Standing",
    (worker) => [marks(worker), worker.reason && h("code.faint.wide", worker.reason)],
    "standing",
  ],
  ["Claims", (worker) => h("span.chips", claimedPool(worker), claimedTopics(worker, 1)), "wide"],
  ["Is allowed", grant, "wide"],
  [
    "Slots",
    (w) => [meter(w.active_jobs, w.max_parallel_jobs), `${w.active_jobs}/${w.max_parallel_jobs}`],
    "slots",
  ],
  ["Heard", (worker) => when(worker.last_heartbeat), "number heard widest"],
];

const words = new WeakMap(); // what a search looks through

function wordsOf(worker) {
  if (!words.has(worker)) {
    const { worker_id, pool, region, reason, topics, ready_topics, capabilities, labels } = worker;
    const labelled = Object.entries(labels).map((pair) => pair.join("="));
    words.set(
      worker,
      [worker_id, pool, region, reason, topics, ready_topics, capabilities, labelled]
        .flat()
        .join(" ")
        .toLowerCase(),
    );
  }
  return words.get(worker);
}

const listed = fromFleet((all, { q = "", standing, pool, topic }) => {
  const wanted = q.toLowerCase().match(/\S+/g) ?? [];
  const groups = Map.groupBy(
    all.filter(
      (worker) =>
        (!pool || worker.pool === pool) &&
        (!topic || worker.topics.includes(topic)) &&
        wanted.every((word) => wordsOf(worker).includes(word)),
    ),
    standingOf,
  );
  const byId = (a, b) => (a.worker_id < b.worker_id ? -1 : 1);
  return {
    shown: (standing ? [standing] : STANDINGS).flatMap(
      (name) => groups.get(name)?.sort(byId) ?? [],
    ),
    pools: [...new Set(all.map((worker) => worker.pool))].sort().slice(0, 500),
  };
});

function rows(shown, key) {
  const port = document.querySelector(".fleet");
  const scrolled = port?.dataset.filters === key ? port.scrollTop : 0;
  const first = Math.max(0, Math.min(Math.floor(scrolled / ROW_PX), shown.length) - SPARE_ROWS);
  const some = shown.slice(first, first + Math.ceil(innerHeight / ROW_PX) + 2 * SPARE_ROWS);
  const gap = (name, count) =>
    h("tr.gap", { key: name, "aria-hidden": "true", "--height": `${count * ROW_PX}px` });
  const row = (worker, n) =>
    h(
      "tr",
      {
        key: `${worker.standing === "refused"} ${worker.worker_id}`,
        "aria-rowindex": first + n + 2,
      },
      cells(COLUMNS, worker),
    );
  return h(
    "div.scroll.fleet",
    {
      key,
      "data-filters": key,
      tabindex: 0,
      role: "group",
      "aria-label": "Workers",
      onscroll: redraw,
    },
    h(
      "table",
      { "aria-rowcount": shown.length + 1 },
      h("thead", headRow(COLUMNS)),
      h(
        "tbody",
        gap("above", first),
        some.map(row),
        gap("below", shown.length - first - some.length),
      ),
    ),
  );
}

export function workers({ query }) {
  const head = heading(
    "Workers",
    "What each worker claims, beside what the registry allows it. Trouble comes first.",
  );
  if (!live.workers) return [head, LOADING];
  const { all, standings, serving } = census();
  if (!all)
    return [
      head,
      h(
        "div.card",
        empty(
          "No workers yet",
          "Make one with `capward worker new hello`, and start it. It appears with its first heartbeat.",
        ),
      ),
    ];
  const key = JSON.stringify(query);
  const { shown, pools } = listed(key, query);
  const present = STANDINGS.filter((name) => standings.has(name) || name === query.standing);
  return [
    head,
    h(
      "div.filters",
      tabs("standing", [
        ["", "all", all],
        ...present.map((name) => [name, name, standings.get(name) ?? 0]),
      ]),
      field("q", "Search workers"),
      choice("pool", "Any pool", pools),
      choice("topic", "Any topic", [...serving.keys()].sort()),
    ),
    h(
      "div.card",
      shown.length ? rows(shown, key) : noMatch("workers"),
      h("footer", `${number(shown.length)} of ${number(all)} workers`),
    ),
  ];
}

function comparison(worker) {
  const { allowed } = worker;
  const granted = (names) =>
    allowed && !allowed.revoked ? (names.length ? chips(names) : "nothing") : grant(worker);
  const gets = worker.topics.length
    ? worker.topics.slice(0, 50).map((name) => link("topics", name))
    : "no jobs";
  const claimed = worker.ready_topics.length
    ? h("span.chips", claimedTopics(worker, 50))
    : h("span.faint", "names none");
  const lines = [
    [
      "Identity",
      code(worker.worker_id),
      allowed ? code(allowed.credential) : grant(worker),
      badge(worker.standing),
    ],
    [
      "Pool",
      claimedPool(worker),
      granted(allowed?.pools),
      worker.topics.length ? chips([worker.pool]) : NONE,
    ],
    ["Topics", claimed, granted(allowed?.topics), h("span.chips", gets)],
  ];
  const columns = ["", "Claims", "Is allowed", "Gets"].map((title, n) => [
    title,
    (line) => line[n],
    !n && "faint",
  ]);
  return table(columns, lines, ([name]) => name);
}

const telemetry = (worker) =>
  facts({
    Slots: [
      meter(worker.active_jobs, worker.max_parallel_jobs),
      `${worker.active_jobs} of ${worker.max_parallel_jobs}`,
    ],
    CPU: [meter(worker.cpu_load, 100), `${Math.round(worker.cpu_load)}%`],
    Memory: [meter(worker.memory_load, 100), `${Math.round(worker.memory_load)}%`],
    GPU: worker.gpu_utilization > 0 && [
      meter(worker.gpu_utilization, 100),
      `${Math.round(worker.gpu_utilization)}%`,
    ],
    Heartbeat: when(worker.last_heartbeat),
    Handshake: when(worker.last_handshake),
    Region: worker.region,
    Type: worker.type,
    Capabilities: chips(worker.capabilities),
    Labels: chips(Object.entries(worker.labels).map((pair) => pair.join("="))),
  });

function drain(id) {
  const drained = load("/drains", live.revision, { gap: 0 }).data;
  if (!drained) return null;
  const [label, method, effect] = Object.hasOwn(drained, id)
    ? ["Resume", "DELETE", "It is sent jobs again."]
    : ["Drain", "PUT", "It is sent no new jobs until it is resumed. Those that it runs go on."];
  return action(label, {
    question: `${label} ${id}?`,
    effect,
    request: [method, `/drains/${segment(id)}`],
  });
}

export function worker({ id }) {
  const member = live.workers?.get(id);
  const rival = live.refused.find((each) => each.worker_id === id);
  const found = member ?? rival;
  const why = load(`/explain/worker/${segment(id)}`, live.surveys, { gap: 3000 });
  const history = load(
    `/evidence${search({ worker: id, kind: "worker", limit: 8 })}`,
    `${found?.standing}${found?.online}${Math.floor(live.surveys / 5)}`,
  );
  const explained = (said) => [
    said.reasons.length > 0 && reasons(said.reasons),
    obstacles("topics", said.topics, said.left_out),
  ];
  return [
    crumb("workers", "Workers"),
    heading(
      id,
      found && [marks(found), found.reason && code(found.reason)],
      h("a.button", { href: to("jobs", "", { worker: id }) }, "Its jobs"),
      member && drain(id),
    ),
    member &&
      rival &&
      callout(
        "bad",
        "Another process claims this id, and is refused",
        `The reason is ${rival.reason}. It claims pool ${rival.pool}, and changes nothing shown here.`,
      ),
    found && card("Claimed and allowed", comparison(found)),
    card("What it can take", loaded(why, explained)),
    found && card("Telemetry", telemetry(found), h("span.faint", "as the worker reports it")),
    history.data?.items.length > 0 &&
      card(
        "Changes of standing",
        records(history.data.items),
        h("a", { href: to("evidence", "", { worker: id }) }, "All evidence"),
      ),
  ];
}
