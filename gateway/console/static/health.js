// Shows the one-word state of the mesh in the page's header, and the notice that explains a bad one.

import { byId, set, setText } from "./dom.js";

export const PAUSED = { tone: "idle", label: "Paused", isStale: true };
export const LOST = {
  tone: "bad",
  label: "No connection",
  notice: "The gateway does not answer, so nothing here is current. Trying again.",
  isStale: true,
};

export function healthOf({ gateway, services }) {
  const missing = gateway.missing_roles;
  if (gateway.draining) {
    const notice = "This gateway is draining: it finishes its replies, takes no new ones, and then exits.";
    return { tone: "warn", label: "Draining", notice };
  }
  if (missing.length) {
    const isStarting = (role) => services.some((each) => each.role === role && each.state === "starting");
    return missing.every(isStarting)
      ? { tone: "warn", label: "Starting", notice: `Waiting for ${missing.join(" and ")} to load the model.` }
      : {
          tone: "bad",
          label: "Not ready",
          notice: `No ${missing.join(" or ")} worker is ready. Start one, or see its log.`,
        };
  }
  if (gateway.redis_away) {
    const notice = "Redis does not answer. The mesh goes on serving, with the members that it last knew.";
    return { tone: "warn", label: "Redis is away", notice };
  }
  return { tone: "good", label: "Ready" };
}

export function showHealth({ tone, label, notice = "", isStale = false }) {
  set(document.body, { "data-stale": isStale ? tone : null });
  for (const [id, text] of Object.entries({ health: label, notice })) {
    set(byId(id), { "data-tone": tone });
    setText(byId(id), text);
  }
  document.title = notice ? `${label} · Daybreak` : "Daybreak";
}
