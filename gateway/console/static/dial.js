// Draws one service in the diagram as a dial. The outer ring shows its running requests out of max_num_seqs,
// or else its share of busy time. The inner ring shows its KV cache usage.

import { html, set, setText, svg } from "./dom.js";
import { bytes, count, joined, percent, sum } from "./format.js";
import { createLetter } from "./versions.js";

const ring = (name, r) => svg("circle", { class: name, cx: 50, cy: 50, r, pathLength: 1 });

export function createDial({ id, role, state }) {
  const [figure, unit, queue] = [html("b"), html("small"), html("span", { class: "queue" })];
  const [caption, letter, version] = [html("span", { class: "caption" }), createLetter(), html("small")];
  const rings = svg(
    "svg",
    { viewBox: "0 0 100 100" },
    ring("track", 46),
    ring("load", 46),
    ring("usage", 37),
  );
  const name = state === "missing" ? id : id.replace(`${role}-`, "");
  const element = html(
    state === "missing" ? "div" : "button",
    { class: "dial", "data-id": id, "data-role": role },
    html("span", { class: "face" }, rings, figure, unit, queue),
    html("span", { class: "name" }, name),
    caption,
    html("span", { class: "version" }, letter.element, version),
  );

  function update(service) {
    const { running, waiting, kv_entries: entries, kv_cache_usage: usage } = service.counters;
    const [number, noun] = role === "kvstore" ? [entries, "stored"] : [running, "running"];
    const activity = activityOf(service);
    setText(figure, count(number) || "–");
    set(figure, { "--digits": figure.textContent.length });
    setText(unit, number == null ? "" : noun);
    setText(queue, waiting ? `+${count(waiting)}` : "");
    setText(caption, activity);
    letter.update(service.version);
    setText(version, service.version.name);
    const load = [
      number != null && `${number} ${noun}`,
      waiting && `${waiting} waiting`,
      usage && `${percent(usage)} of KV`,
    ];
    const description = joined(id, ...load, activity, service.version.name);
    set(element, {
      "--load": Math.min(
        service.max_num_seqs ? (running ?? 0) / service.max_num_seqs : (service.rates.busy_seconds ?? 0),
        1,
      ),
      "--usage": usage ?? 0,
      "data-state": service.in_reach === false && service.state === "ready" ? "distant" : service.state,
      "data-busy": running || tokenRate(service) ? "" : null,
      "aria-expanded": state === "missing" ? null : service.isSelected,
      "aria-label": description,
      tabindex: service.isHere ? 0 : -1,
      title: description,
    });
  }
  return { element, update };
}

const tokenRate = ({ rates }) => sum([rates.prefilled_tokens, rates.decoded_tokens]);

function activityOf(service) {
  const { role, state, counters, rates } = service;
  if (state !== "ready") return state === "missing" ? "" : state;
  if (!service.in_reach) return "out of reach";
  if (role === "gateway") return service.isHere ? "this one" : "";
  if (role === "kvstore") return bytes(sum([counters.kv_memory_bytes, counters.kv_disk_bytes]));
  // Decoded tokens come first, since a decode worker's prefill tokens would dwarf them.
  const rate = rates.decoded_tokens || rates.prefilled_tokens;
  return rate ? `${count(rate)} tok/s` : counters.running ? "busy" : "idle";
}
