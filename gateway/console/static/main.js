// Polls the gateway's state while the page is visible, and passes it to each part of the page.

import { apiKey, couldBeKey, get, ApiError } from "./api.js";
import { showCharts } from "./charts.js";
import { showModels } from "./chat.js";
import { byId, set, setText } from "./dom.js";
import { healthOf, LOST, PAUSED, showHealth } from "./health.js";
import { showMesh } from "./mesh.js";
import { showRollouts } from "./rollouts.js";
import "./theme.js";
import { showTimelines } from "./timelines.js";
import { updateVersions } from "./versions.js";

const ADMIN_MS = 1000;
const TENANT_MS = 10_000;
const RETRY_MS = 2000;

// The access level is "unknown", "locked", "tenant" or "admin". The stylesheets pick what each one sees.
const page = document.body.dataset;
let isPaused = false;
let timer = 0;
let latestTurn = 0;

async function refresh() {
  clearTimeout(timer);
  const turn = ++latestTurn;
  if (document.hidden || isPaused) return;
  const outcome = await ask().catch((error) => ({ error }));
  if (turn !== latestTurn) return; // The key has changed meanwhile, or the page was paused.
  const { error, state, models } = outcome;
  const isLocked = error instanceof ApiError && error.status === 401;
  byId("forget-key").hidden = !apiKey.get() || isLocked;
  if (isLocked) return lock();
  timer = setTimeout(refresh, error ? RETRY_MS : state ? ADMIN_MS : TENANT_MS);
  // A proxy answers with 5xx for a gateway that is gone.
  if (error)
    return showHealth(error.status < 500 ? { ...LOST, label: "Refused", notice: error.message } : LOST);
  enter(state ? "admin" : "tenant");
  showModels(models);
  showHealth(state ? healthOf(state) : { tone: "good", label: "Chat only" });
  if (!state) return;
  updateVersions(state);
  showMesh(state);
  showRollouts(state.models);
  showCharts(state.history);
  showTimelines(state.requests.map((request) => ({ ...request, age: state.now - request.began_at })));
}

async function ask() {
  try {
    if (page.access !== "tenant") {
      const state = await get("admin/console");
      return { state, models: state.served };
    }
  } catch (error) {
    if (error.status !== 403) throw error;
  }
  return { models: (await get("v1/models")).data.map((model) => model.id) };
}

function enter(access) {
  // When a key loses its rights, nothing of the mesh or the chat may stay in the page.
  if (["admin", "tenant"].includes(page.access) && access !== page.access) return location.reload();
  if (page.access === "locked" && access === "tenant") queueMicrotask(() => byId("prompt").focus());
  page.access = access;
}

function lock() {
  enter("locked");
  showHealth({ tone: "idle", label: "Locked" });
  setText(byId("gate-error"), apiKey.get() && "That key is wrong, or has been removed. Enter another.");
  byId("key").focus();
}

byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!couldBeKey(key))
    return setText(byId("gate-error"), "That is not a key. Copy only the key, and try again.");
  apiKey.set(key);
  setText(byId("gate-error"), "");
  refresh();
});

byId("forget-key").addEventListener("click", () => {
  apiKey.set("");
  location.reload();
});

byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  set(byId("pause"), { "aria-pressed": isPaused });
  if (isPaused) showHealth(PAUSED);
  refresh();
});

document.addEventListener("visibilitychange", () => page.access === "locked" || refresh());
refresh();
