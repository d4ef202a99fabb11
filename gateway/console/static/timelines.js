// Lists recent requests. Each is a bar of its steps on a shared time scale, and expands to one lane per step.

import { byId, html, set, setText, sync, syncFacts } from "./dom.js";
import { ago, count, duration, joined, percent, plural } from "./format.js";
import { createLetter, versionOf } from "./versions.js";

const MAX_ROWS = 20;
const TONES = { running: "live", done: "good", failed: "bad", cancelled: "idle" };

const list = byId("timelines");
const filter = byId("only-trouble");
const own = new Set();
let latest = [];
let shown = [];

/** Mark the request with this completion id as sent from this page's chat. */
export function markOwn(completionId) {
  own.add(completionId.split("-").pop());
}

export function showTimelines(requests) {
  latest = requests;
  const onlyTrouble = filter.getAttribute("aria-pressed") === "true";
  // Rows must not move under someone who is reading one.
  const isHeld = Boolean(list.querySelector("[open], :focus-visible"));
  const wanted = requests.filter((request) => !onlyTrouble || isTroubled(request)).slice(0, MAX_ROWS);
  shown = isHeld ? shown.map((row) => requests.find((request) => request.id === row.id) ?? row) : wanted;
  sync(list, shown, createRow);
  fitScale();

  const troubled = requests.filter(isTroubled).length;
  set(filter, { "data-count": troubled || null });
  set(list, {
    "data-empty": onlyTrouble
      ? "No recent request has failed over or failed."
      : "No requests yet. Send one from the chat.",
  });
  setText(byId("requests-summary"), isHeld ? "held while you read" : "through this gateway, newest first");
}

/** Set the time scale so that the longest request in view fills its track. */
function fitScale() {
  const frame = list.getBoundingClientRect();
  const inView = shown.filter((_, index) => {
    const { top, bottom } = list.children[index].getBoundingClientRect();
    return bottom > frame.top && top < frame.bottom;
  });
  set(list, { "--scale": Math.max(0.001, ...inView.map((request) => request.seconds)) });
}

const isTroubled = (request) => request.failovers > 0 || request.outcome === "failed";

function createRow() {
  const [dot, track, tag] = [
    html("i", { class: "dot" }),
    html("span", { class: "track" }),
    html("span", { class: "tag" }),
  ];
  const [tokens, seconds] = [html("span", { class: "tokens" }), html("span", { class: "seconds" })];
  const [lanes, facts] = [html("div", { class: "lanes" }), html("dl", { class: "facts" })];
  const [name, letter] = [html("code"), createLetter()];
  const title = html("span", { class: "title" }, name, letter.element);
  const summary = html("summary", {}, dot, title, tokens, track, tag, seconds);
  const element = html("details", { class: "request", name: "request" }, summary, lanes, facts);
  element.addEventListener("toggle", () => showTimelines(latest));

  function update(request) {
    const { outcome, failovers, prompt_tokens: prompt, reply_tokens: reply, cached_tokens: cached } = request;
    const steps = request.steps.map((step, index) => ({ ...step, id: index }));
    const [remark, tone] = remarkOn(request);
    set(dot, { "data-tone": TONES[outcome], role: "img", "aria-label": outcome });
    set(tag, { "data-tone": tone });
    setText(name, request.request_id?.slice(0, 8) ?? "–");
    letter.update(versionOf(request));
    setText(tag, remark);
    setText(tokens, prompt == null ? "" : `${count(prompt)} → ${count(reply) || "…"}`);
    setText(seconds, duration(request.seconds));
    set(track, { "--length": request.seconds });
    sync(track, steps, createBar);
    if (!element.open) return;
    set(lanes, { "--scale": request.seconds });
    sync(lanes, steps, createLane);
    syncFacts(facts, [
      ["Request", request.request_id],
      ["Began", ago(request.age)],
      ["Outcome", joined(outcome, request.error, failovers && plural(failovers, "failover"))],
      ["Tenant", request.tenant],
      ["Model", joined(request.model, request.revision)],
      ["Route", request.route],
      ["First token", duration(request.first_token)],
      [
        "Prompt",
        prompt != null && joined(plural(prompt, "token"), cached && `${percent(cached / prompt)} cached`),
      ],
      ["Reply", reply != null && plural(reply, "token")],
      ["Steps left out", request.steps_left_out && String(request.steps_left_out)],
      ["Trace", request.trace_id],
    ]);
  }
  return { element, update };
}

function remarkOn({ request_id: id, outcome, failovers }) {
  if (outcome === "failed") return ["failed", "bad"];
  if (failovers) return ["failover", "warn"];
  if (outcome === "cancelled") return ["cancelled", "idle"];
  return own.has(id) ? ["your chat", "live"] : ["", null];
}

/** Create the bar of one step. The part in which the step waits for another is drawn as a thin line. */
function createBar() {
  const element = html("i", { class: "bar" });
  function update({ kind, start, seconds, wait, error }) {
    set(element, {
      "data-role": kind,
      "data-failed": error ? "" : null,
      "--start": start,
      "--length": seconds,
      "--wait": seconds && wait / seconds,
    });
  }
  return { element, update };
}

function createLane() {
  const [name, seconds, bar] = [html("code"), html("span", { class: "seconds" }), createBar()];
  const error = html("span", { class: "tag", "data-tone": "bad" });
  const element = html(
    "div",
    { class: "lane" },
    name,
    html("span", { class: "track" }, bar.element),
    error,
    seconds,
  );
  function update(step) {
    bar.update(step);
    setText(name, step.worker || step.kind);
    setText(error, step.error ? "failed" : "");
    set(error, { title: step.error });
    setText(seconds, duration(step.seconds));
  }
  return { element, update };
}

list.addEventListener("scroll", fitScale, { passive: true });
filter.addEventListener("click", () => {
  set(filter, { "aria-pressed": filter.getAttribute("aria-pressed") !== "true" });
  list.querySelector("[open]")?.removeAttribute("open");
  showTimelines(latest);
});
