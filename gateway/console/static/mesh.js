// Draws the mesh as a diagram: a band for each zone, a column for each role, and a dial for each service.

import { createDial } from "./dial.js";
import { byId, html, set, setText, sync } from "./dom.js";
import { bytes, joined, plural, sum } from "./format.js";
import { showInspector } from "./inspector.js";
import { showLinks } from "./links.js";
import { withRates } from "./rates.js";
import { versionOf } from "./versions.js";

const ROLES = {
  gateway: "Gateway",
  vision: "Vision",
  prefill: "Prefill",
  decode: "Decode",
  kvstore: "Store",
};
const NEWS_MS = 15_000;

let gateway = null;
let services = [];
let selected = null;
let newsTimer = 0;

export function showMesh(state) {
  if (gateway) announce(services, state.services);
  ({ gateway } = state);
  services = withRates(state.services);
  const here = services.find((service) => service.id === gateway.id);
  if (here)
    Object.assign(here, {
      max_num_seqs: gateway.max_num_seqs,
      counters: { running: gateway.running, waiting: gateway.waiting },
    });
  draw();
}

function draw() {
  if (!services.some((service) => service.id === selected)) selected = null;
  const vacancies = gateway.missing_roles
    .filter((role) => !services.some((service) => service.role === role))
    .map((role) => ({
      id: `no ${role} worker`,
      role,
      zone: gateway.zone,
      state: "missing",
      counters: {},
      rates: {},
    }));
  const places = [...services, ...vacancies].map((service) => ({
    ...service,
    isHere: service.id === gateway.id,
    isSelected: service.id === selected,
    version: versionOf(service),
  }));
  places.sort((a, b) => a.version.number - b.version.number);
  const roles = Object.keys(ROLES).filter((role) => places.some((place) => place.role === role));
  const zones = zoneNames(places).map((id) => ({
    id,
    cells: roles.map((role) => ({
      id: role,
      places: places.filter((p) => p.zone === id && p.role === role),
    })),
  }));

  const fullest = roles.map((_, index) => Math.max(...zones.map((zone) => zone.cells[index].places.length)));
  const isRoomy = places.length <= 10 && Math.max(...fullest) <= 3;
  const rows = sum(zones.map(({ cells }) => Math.max(...cells.map((cell) => cell.places.length))));
  // A roomy cell is one dial wide. Any other is a little wider than it is tall.
  const widths = fullest.map((size) => (isRoomy ? 1 : Math.ceil(Math.sqrt(1.5 * size - 0.5))));
  set(byId("diagram"), {
    "--columns": widths.map((width) => `minmax(0, ${width + 0.4}fr)`).join(" "),
    "--across": sum(widths),
    "--rows": rows,
    "data-density": isRoomy ? "roomy" : places.length > 20 ? "dense" : "medium",
  });
  sync(
    byId("roles"),
    roles.map((id) => ({ id, size: services.filter((s) => s.role === id).length })),
    createHeading,
  );
  sync(byId("zones"), zones, createZone);

  const flow = sum(services.flatMap((service) => Object.values(service.inflows)));
  const summary = [plural(services.length, "service"), zones.length > 1 && plural(zones.length, "zone")];
  setText(byId("mesh-summary"), joined(...summary, flow && `${bytes(flow)}/s of KV`));
  showInspector(services.find((service) => service.id === selected));
  showLinks({ gateway, services, roles, selected, isBundled: !isRoomy });
}

/** Return the zones' names in order, with this gateway's zone first. */
function zoneNames(places) {
  return [...new Set([gateway.zone, ...places.map((place) => place.zone).sort()])];
}

function createHeading({ id }) {
  const number = html("span");
  const element = html("div", { "data-role": id }, ROLES[id], number);
  return { element, update: ({ size }) => setText(number, size > 1 ? String(size) : "") };
}

function createZone({ id }) {
  const cells = html("div", { class: "cells" });
  const label = id ? `Zone ${id}` : "Default zone";
  const element = html(
    "div",
    { class: "zone", role: "group", "aria-label": label },
    id && html("h3", {}, id),
    cells,
  );
  return { element, update: (zone) => sync(cells, zone.cells, createCell) };
}

function createCell({ id }) {
  const element = html("div", { class: "cell", "data-role": id });
  return { element, update: ({ places }) => sync(element, places, createDial) };
}

function announce(before, after) {
  const states = new Map(before.map((service) => [service.id, service.state]));
  const changes = [
    ...before.filter(({ id }) => !after.some((other) => other.id === id)).map(({ id }) => `${id} left`),
    ...after.filter(({ id, state }) => states.get(id) !== state).map(({ id, state }) => `${id} is ${state}`),
  ];
  if (!changes.length) return;
  setText(
    byId("mesh-news"),
    joined(...changes.slice(0, 3), changes.length > 3 && `${changes.length - 3} more`),
  );
  clearTimeout(newsTimer);
  newsTimer = setTimeout(() => setText(byId("mesh-news"), ""), NEWS_MS);
}

byId("zones").addEventListener("click", (event) => {
  const id = event.target.closest(".dial")?.dataset.id;
  selected = id === selected ? null : id;
  draw();
});

// The dials are one stop for the Tab key, since there may be dozens. Arrows move among them.
byId("zones").addEventListener("keydown", (event) => {
  const dials = [...byId("zones").querySelectorAll("button.dial")];
  const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
  if (step) {
    event.preventDefault();
    dials.at((dials.indexOf(event.target) + step) % dials.length).focus();
  } else if (event.key === "Escape") {
    selected = null;
    draw();
  }
});
