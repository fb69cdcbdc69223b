// Charts over the stream's points. Pointing at one, or the arrow keys, reads its values out.

import { h, redraw } from "./dom.js";
import { clock, sum } from "./format.js";

const BINS = 60;
const [WIDTH, HEIGHT] = [1000, 100];

/** The last `seconds` of the points, in groups of about equal time: `{at, seconds, points}`. */
export function binned(points, seconds) {
  const recent = points.filter((point) => point.at > points.at(-1).at - 1000 * seconds);
  const span = recent.length ? recent.at(-1).at - recent[0].at : 0;
  const step = span < 30_000 ? 1 : 6000 * Math.ceil(span / BINS / 6000);
  const groups = Map.groupBy(recent, (point) => Math.floor(point.at / step));
  return [...groups.values()].map(bin);
}

export const bin = (points) => ({
  at: points.at(-1)?.at,
  seconds: sum(points.map((point) => point.seconds)),
  points,
});

/** Turns a count that each point has into a rate per second for a bin. */
export const rate = (count) => (bin) =>
  bin.seconds ? sum(bin.points.map(count)) / bin.seconds : null;

function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].map((step) => step * power).find((top) => top >= value);
}

let reading = {}; // which chart is pointed at, and at which bin

/** A series is `{label, colour, value(bin)}`; its value is null where nothing is known. */
export function chart({ title, figure, unit, bins, series, format, least, stacked, quiet }) {
  const values = series.map((each) => bins.map(each.value));
  const tops = values.map((row, n) =>
    stacked ? row.map((_, at) => sum(values.slice(0, n + 1).map((below) => below[at]))) : row,
  );
  const top = ceiling(Math.max(least, ...tops.flat()));
  const x = (at) => (WIDTH * (bins[at].at - bins[0].at)) / (bins.at(-1).at - bins[0].at);
  const spot = (at, value) => `${x(at).toFixed(1)},${(HEIGHT * (1 - value / top)).toFixed(1)}`;
  const picked = reading.title === title && bins[reading.at] ? reading.at : null;
  const pick = (at) => {
    reading = { title, at };
    redraw();
  };

  function shape(row, n) {
    const known = row.flatMap((value, at) => (value == null ? [] : [at]));
    const floor = (at) => spot(at, (stacked && tops[n - 1]?.[at]) || 0);
    const line = known
      .map((at) => `${row[at - 1] == null ? "M" : "L"}${spot(at, row[at])}h0`)
      .join("");
    const area = [...known.map((at) => spot(at, row[at])), ...known.toReversed().map(floor)];
    return h(
      "g",
      { "--colour": `var(--${series[n].colour})` },
      (stacked || (n === 0 && known.length === row.length)) &&
        h("polygon", { points: area.join(" ") }),
      h("path", { d: line }),
    );
  }

  const plot = () =>
    h(
      "div.plot",
      h(
        "div.levels",
        [top, top / 2, 0].map((level) => h("span", level ? format(level) : "0")),
      ),
      h(
        "svg",
        {
          viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
          preserveAspectRatio: "none",
          role: "img",
          tabindex: 0,
          "aria-label": `${title} over time. The arrow keys step through it.`,
          onpointermove({ clientX, currentTarget }) {
            const { left, width } = currentTarget.getBoundingClientRect();
            const gaps = bins.map((_, at) => Math.abs(x(at) - (WIDTH * (clientX - left)) / width));
            pick(gaps.indexOf(Math.min(...gaps)));
          },
          onkeydown({ key }) {
            const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
            if (step) pick(Math.max(0, Math.min(bins.length - 1, (picked ?? bins.length) + step)));
          },
          onpointerleave: () => pick(null),
          onblur: () => pick(null),
        },
        h("path.grid", { d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0,${y}H${WIDTH}`).join("") }),
        tops.map(shape).toReversed(),
        picked !== null && h("path.cursor", { d: `M${x(picked)},0V${HEIGHT}` }),
      ),
      h("div.times", h("span", clock(bins[0].at)), h("span", clock(bins.at(-1).at))),
    );

  const key = (each, n) =>
    h(
      "li",
      { "--colour": `var(--${each.colour})` },
      each.label,
      picked !== null && h("strong", format(values[n][picked])),
    );

  return h(
    "section.card.chart",
    { "aria-label": title },
    h("header", h("h2", title), picked !== null && h("span.faint", clock(bins[picked].at))),
    h("p.figure", h("strong", figure), " ", unit),
    bins.length > 1 ? plot() : h("div.plot.waiting", "Gathering the first points…"),
    h("ul.legend", series.length ? series.map(key) : h("li.quiet", quiet)),
  );
}
