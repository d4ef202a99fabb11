// A version is one revision of one model. If the mesh has several, each is labelled with a letter.

import { html, set, setText } from "./dom.js";
import { joined } from "./format.js";

const keyOf = (model, revision) => JSON.stringify([model, revision]);

// Each version is {model, revision, number, isStable}, and keeps its number while it is in the mesh.
let versions = new Map();

export function updateVersions({ models, services }) {
  const present = [
    ...models.flatMap(({ name, revisions }) =>
      revisions.map((each) => ({ model: name, revision: each.name })),
    ),
    ...services.filter(({ model, revision }) => model && revision), // `models` omits unreachable ones.
  ];
  const keys = new Set(present.map(({ model, revision }) => keyOf(model, revision)));
  versions = new Map([...versions].filter(([key]) => keys.has(key)));
  for (const { model, revision } of present) {
    const key = keyOf(model, revision);
    const number = versions.get(key)?.number ?? firstFreeNumber();
    const isStable = !models.some((each) => each.name === model && each.revision !== revision);
    versions.set(key, { model, revision, number, isStable });
  }
}

function firstFreeNumber() {
  const taken = new Set([...versions.values()].map(({ number }) => number));
  let number = 0;
  while (taken.has(number)) number++;
  return number;
}

export const hasSeveralVersions = () => versions.size > 1;

/** Return a service's version. `letter` and `name` are empty when there is nothing to tell it apart from. */
export function versionOf({ model, revision }) {
  const version = versions.get(keyOf(model, revision));
  if (!version) return { number: -1, letter: "", name: "", isStable: true };
  const all = [...versions.values()];
  const hasSeveralModels = all.some((other) => other.model !== model);
  const isNamed = all.some((other) => other.model === model && other.revision !== "default");
  const { number } = version;
  const letter = String.fromCharCode(65 + (number % 26)) + (Math.floor(number / 26) || "");
  return {
    ...version,
    letter: hasSeveralVersions() ? letter : "",
    name: joined(hasSeveralModels && model.split("/").pop(), isNamed && revision),
  };
}

export function createLetter() {
  const element = html("b", { class: "letter" });
  function update({ letter, name, isStable }) {
    setText(element, letter);
    set(element, { title: name, "data-other": isStable ? null : "" });
  }
  return { element, update };
}
