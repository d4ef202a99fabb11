// Shows each model's traffic split when there are several versions, and is the legend for their letters.

import { byId, html, set, setText, sync } from "./dom.js";
import { joined, percent } from "./format.js";
import { createLetter, hasSeveralVersions, versionOf } from "./versions.js";

const hasRollout = (model) => model.revisions.length > 1 || model.last_rollout;

export function showRollouts(models) {
  const notable = models.filter((model) => hasSeveralVersions() || hasRollout(model));
  sync(
    byId("rollouts"),
    notable.map((model) => ({ ...model, id: model.name })),
    createRollout,
  );
}

function createRollout({ name }) {
  const [phase, shares, note] = [html("span", { class: "tag" }), html("ul"), html("p")];
  const element = html("div", { class: "rollout" }, html("h3", {}, name), phase, shares, note);
  function update(model) {
    const { revisions, last_rollout: outcome } = model;
    set(element, { "data-plain": hasRollout(model) ? null : "" });
    const has = (state) => revisions.some((revision) => revision.state === state);
    const label = has("canary") ? "canary running" : has("retiring") ? "rollout ending" : "steady";
    setText(phase, label);
    set(phase, { "data-tone": label === "steady" ? "good" : "warn" });
    sync(
      shares,
      revisions.map((revision) => ({ ...revision, id: revision.name, model: name })),
      createShare,
    );
    setText(note, outcome && !has("canary") ? `Last rollout: ${outcome.replace("_", " ")}` : "");
  }
  return { element, update };
}

function createShare() {
  const [letter, text] = [createLetter(), html("span")];
  const element = html("li", {}, letter.element, text);
  function update({ model, name, state, share }) {
    letter.update(versionOf({ model, revision: name }));
    set(element, { "--share": share, "data-state": state });
    setText(text, joined(name, state, share && percent(share)));
  }
  return { element, update };
}
