// Draws the diagram's links: KV transfer rates as each receiver counts them, and this gateway's open calls.

import { byId, set, setText, svg, sync } from "./dom.js";
import { bytes } from "./format.js";
import { curve } from "./geometry.js";

// More links or labels would hide the dials, and keep the browser busy.
const MAX_LINKS = 40;
const MAX_LABELS = 8;
const DOT_GAP = "0.875rem";

const stillness = matchMedia("(prefers-reduced-motion: reduce)");
const [callLayer, flowLayer] = [svg("g"), svg("g")];
byId("links").append(callLayer, flowLayer);
let scene = null;

/** Draw the links. With `isBundled` they join whole cells. With `selected`, only that service's are drawn. */
export function showLinks(next) {
  scene = next;
  const { gateway, services, selected, isBundled } = scene;
  const spots = measure();
  const dials = [...spots.values()];
  const field = { dials, cells: dials.map((dial) => dial.cell), size: 2 * dials[0]?.halfWidth };

  function linksOf(triples) {
    const links = new Map();
    for (const [source, target, amount] of triples) {
      let [from, to] = [spots.get(source), spots.get(target)];
      if (!from || !to || from === to || (selected && source !== selected && target !== selected)) continue;
      if (isBundled && !selected && from.cell !== to.cell) [from, to] = [from.cell, to.cell];
      const id = `${from.id} > ${to.id}`;
      links.set(id, { id, from, to, field, amount: amount + (links.get(id)?.amount ?? 0) });
    }
    // In a large mesh, idle links are left out.
    const wanted = [...links.values()].filter((link) => link.amount || !isBundled || selected);
    const largest = wanted.sort((a, b) => b.amount - a.amount).slice(0, MAX_LINKS);
    return largest.map((link, rank) => ({ ...link, rank })).sort((a, b) => a.id.localeCompare(b.id));
  }

  const calls = Object.entries(gateway.calls).map(([id, open]) => [gateway.id, id, open]);
  const flows = services.flatMap(({ id, inflows }) =>
    Object.entries(inflows).map(([sender, rate]) => [sender, id, rate]),
  );
  sync(callLayer, isBundled && !selected ? [] : linksOf(calls), createCall);
  sync(flowLayer, linksOf(flows), createFlow);
}

/** Return each dial's position and size by service id, with those of its cell under `cell`. */
function measure() {
  const frame = byId("links").getBoundingClientRect();
  const spotOf = (element, id, role, isRound) => {
    const { left, top, width, height } = element.getBoundingClientRect();
    const [halfWidth, halfHeight, column] = [width / 2, height / 2, scene.roles.indexOf(role)];
    return {
      id,
      role,
      column,
      isRound,
      halfWidth,
      halfHeight,
      x: left - frame.left + halfWidth,
      y: top - frame.top + halfHeight,
    };
  };
  const spots = new Map();
  for (const element of byId("zones").querySelectorAll(".cell")) {
    const { role } = element.dataset;
    const zone = element.closest(".zone").ariaLabel;
    const cell = { ...spotOf(element, `${role} in ${zone}`, role, false), zone };
    for (const dial of element.children) {
      spots.set(dial.dataset.id, {
        ...spotOf(dial.querySelector(".face"), dial.dataset.id, role, true),
        bottom: dial.getBoundingClientRect().bottom - frame.top,
        cell,
      });
    }
  }
  return spots;
}

function createCall() {
  const element = svg("path", { class: "call" });
  const update = ({ from, to, field, amount }) =>
    set(element, { d: curve(from, to, field).d, "data-busy": amount ? "" : null });
  return { element, update };
}

function createFlow({ id, from }) {
  const [ribbon, dots] = [svg("path", { class: "ribbon" }), svg("path", { class: "dots", "--gap": DOT_GAP })];
  const [arrow, label] = [svg("path", { class: "arrow", d: "M-5-4.5 0 0-5 4.5" }), svg("text")];
  const element = svg(
    "g",
    { class: "flow", "data-role": from.role, "data-id": id },
    ribbon,
    dots,
    arrow,
    label,
  );
  // A script animation is used because its speed can change without a jump, unlike a CSS animation's.
  const motion = dots.animate(
    { strokeDashoffset: [DOT_GAP, "0rem"] },
    { duration: 1000, iterations: Infinity },
  );

  function update({ from, to, field, amount, rank }) {
    const { d, labelAt, tip } = curve(from, to, field);
    // The weight is 0 at 1 kB/s, and 1 at 10 GB/s.
    const weight = Math.min(Math.max((Math.log10(amount) - 3) / 7, 0), 1);
    set(element, { "--weight": weight, "data-busy": amount ? "" : null });
    set(ribbon, { d });
    set(dots, { d });
    set(arrow, { transform: tip });
    set(label, labelAt);
    setText(label, amount && rank < MAX_LABELS ? `${bytes(amount)}/s` : "");
    motion.playbackRate = 1 + 4 * weight;
    if (amount && !stillness.matches && !("stale" in document.body.dataset)) motion.play();
    else motion.pause();
  }
  // Unless it is cancelled, the browser keeps an endless animation and its element until the page closes.
  return { element, update, dispose: () => motion.cancel() };
}

const redraw = () => scene && showLinks(scene);
new ResizeObserver(redraw).observe(byId("diagram"));
new MutationObserver(redraw).observe(document.body, { attributeFilter: ["data-stale"] });
stillness.addEventListener("change", redraw);
