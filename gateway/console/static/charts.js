// Charts this gateway's recent latency, cache hit rate and throughput. Each headline covers the last minute.

import { byId, html, set, setText, svg, sync } from "./dom.js";
import { ago, count, duration, percent } from "./format.js";

// The first of a chart's `lines` is its headline. The second, if any, is the 95th percentile.
const CHARTS = [
  { id: "First token", role: "prefill", lines: ["first_token_p50", "first_token_p95"], write: duration },
  { id: "Time per token", role: "decode", lines: ["per_token_p50", "per_token_p95"], write: duration },
  {
    id: "Prefix hit rate",
    role: "kvstore",
    lines: ["hit_rate"],
    write: percent,
    top: 1,
    unit: "of prompt tokens",
  },
  { id: "Throughput", role: "gateway", lines: ["tokens_per_second"], write: count, unit: "tok/s" },
];
// A line is broken where this many points in a row have no request.
const GAP_POINTS = 4;

export function showCharts(history) {
  sync(
    byId("charts"),
    CHARTS.map((chart) => ({ ...chart, history })),
    createChart,
  );
}

function createChart({ id, role, lines, write, top, unit }) {
  const [figure, aside, when] = [html("b"), html("span"), html("small")];
  const [ceiling, start] = [html("small", { class: "ceiling" }), html("small")];
  const [area, cursor] = [svg("path", { class: "area" }), svg("path", { class: "cursor" })];
  const paths = lines.map((_, index) => svg("path", { class: index ? "line tail" : "line" }));
  const marks = svg("path", { class: "marks" });
  const drawing = svg(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true },
    area,
    ...paths,
    marks,
    cursor,
  );
  const plot = html("div", { class: "plot" }, ceiling, drawing);
  const element = html(
    "figure",
    { class: "chart panel", "data-role": role, tabindex: 0, "aria-label": id },
    html("figcaption", {}, html("h2", {}, id), when),
    html("p", {}, figure, aside),
    plot,
    html("div", { class: "axis" }, start, html("small", {}, "now")),
  );
  let history = null;
  let back = null; // The point under the pointer, counted back from the last one.

  function draw() {
    const { points, step } = history;
    const last = points.length - 1;
    const highest =
      top ?? roundUp(Math.max(...points.flatMap((point) => lines.map((line) => point[line] ?? 0))));
    const runs = lines.map((line) =>
      runsOf(
        points.map((point) => point[line]),
        highest || 1,
      ),
    );
    paths.forEach((path, index) =>
      set(path, { d: runs[index].map((run) => `M${run.join("L")}h0`).join("") }),
    );
    set(area, { d: runs[0].map((run) => `M${run[0][0]},1L${run.join("L")}V1z`).join("") });
    // Each segment ends in a dot, since a segment of one point would draw no line.
    set(marks, { d: runs[0].map((run) => `M${run.at(-1)}h0`).join("") });
    setText(ceiling, highest ? write(highest) : "");
    setText(start, ago(last * step));

    if (back != null) back = Math.min(Math.max(back, 0), last);
    const [value, tail] = lines.map((line) => (back == null ? history.minute : points[last - back])[line]);
    set(cursor, { d: back == null ? "" : `M${1 - back / last},0V1` });
    setText(when, back == null ? "last minute" : ago(back * step));
    setText(figure, write(value) || "–");
    setText(aside, value == null ? "no requests" : (unit ?? `p95 ${write(tail)}`));
  }

  function point(at) {
    back = at;
    draw();
  }
  plot.addEventListener("pointermove", (event) => {
    const { right, width } = plot.getBoundingClientRect();
    point(Math.round(((right - event.clientX) / width) * (history.points.length - 1)));
  });
  plot.addEventListener("pointerleave", () => point(null));
  element.addEventListener("blur", () => point(null));
  element.addEventListener("keydown", ({ key }) => {
    const step = { ArrowLeft: 1, ArrowRight: -1 }[key];
    if (step) point((back ?? -1) + step);
  });

  function update(chart) {
    history = chart.history;
    draw();
  }
  return { element, update };
}

/** Return the unbroken segments of a line, each a list of [x, y] in the unit square. */
function runsOf(values, highest) {
  const runs = [];
  let previous = -Infinity;
  values.forEach((value, index) => {
    if (value == null) return;
    if (index - previous > GAP_POINTS) runs.push([]);
    runs.at(-1).push([index / (values.length - 1), 1 - value / highest]);
    previous = index;
  });
  return runs;
}

function roundUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return value && decade * [1, 1.5, 2, 3, 4, 6, 8, 10].find((multiple) => multiple * decade >= value * 0.999);
}
