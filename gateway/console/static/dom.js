// Builds and updates elements. A string given here always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function filled(element, attributes, children) {
  set(element, attributes);
  element.append(...children.filter(Boolean));
  return element;
}

/** Set attributes on an element. A name that begins with `--` is a CSS variable, and null removes one. */
export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value == null) element.removeAttribute(name);
    else if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
}

/** Set an element's text only if it changed, so that a selection survives and a live region stays quiet. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const views = new WeakMap();

/**
 * Make `parent`'s children match `items`, by each one's `id`. `create(item)` returns `{element, update}`,
 * and `dispose` if it needs clean-up. Elements that remain are kept, with their focus and animations.
 */
export function sync(parent, items, create) {
  const old = views.get(parent) ?? new Map();
  const kept = new Map(items.map((item) => [item.id, old.get(item.id) ?? create(item)]));
  views.set(parent, kept);
  for (const [id, view] of old) {
    if (kept.has(id)) continue;
    view.element.remove();
    view.dispose?.();
  }
  items.forEach((item, index) => {
    const { element, update } = kept.get(item.id);
    if (parent.children[index] !== element) parent.insertBefore(element, parent.children[index] ?? null);
    update(item);
  });
}

/** Fill a `<dl>` from `[term, text]` pairs, leaving out those with no text. */
export function syncFacts(list, pairs) {
  const facts = pairs.filter(([, text]) => text).map(([id, text]) => ({ id, text }));
  sync(list, facts, ({ id }) => {
    const value = html("dd");
    return {
      element: html("div", {}, html("dt", {}, id), value),
      update: ({ text }) => setText(value, text),
    };
  });
}
