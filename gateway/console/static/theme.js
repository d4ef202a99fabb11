// Sets the light or dark theme. It follows the system's setting until the button overrides that.

import { byId, set } from "./dom.js";
import { memory } from "./memory.js";

const chosen = memory("localStorage", "daybreak.theme");
const apply = () => set(document.documentElement, { "data-theme": chosen.get() || null });

byId("theme").addEventListener("click", () => {
  const opposite = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  chosen.set(chosen.get() === opposite ? "" : opposite);
  apply();
});
apply();
