// Implements the chat box, an ordinary client of /v1/chat/completions. The conversation lives only in this page.

import { ApiError, streamChat } from "./api.js";
import { restoreImages, takeImages } from "./attachments.js";
import { byId, html, setText, sync } from "./dom.js";
import { markOwn } from "./timelines.js";
import { Answer, question } from "./turns.js";

const [prompt, picker, turns] = ["prompt", "model", "turns"].map(byId);
// The session id keeps a conversation on one revision, and on the workers that have its KV cache.
const newConversation = () => ({
  session: crypto.getRandomValues(new Uint32Array(4)).join("-"),
  messages: [],
});
let conversation = newConversation();
let stopper = null; // Aborts the reply that is streaming, if there is one.

export function showModels(names) {
  // A model that leaves the mesh stays selected, so that a conversation never switches models by itself.
  const chosen = picker.value;
  const offered = new Set(turns.childElementCount ? [...names, chosen] : names);
  sync(
    picker,
    [...offered].map((id) => ({ id })),
    ({ id }) => ({ element: html("option", { value: id }, id), update() {} }),
  );
  if (offered.has(chosen) && picker.value !== chosen) picker.value = chosen;
  setText(byId("served"), names.join(" · "));
}

function clearChat() {
  stopper?.abort();
  conversation = newConversation();
  turns.replaceChildren();
  setText(byId("chat-error"), "");
}

async function send() {
  if (stopper) return;
  const [text, images] = [prompt.value, takeImages()];
  if (!text.trim() && !images.length) return;
  const { session, messages } = conversation;
  const message = { role: "user", content: contentOf(text, images) };
  const [asked, answer] = [question(text, images), new Answer()];
  prompt.value = "";
  setText(byId("chat-error"), "");
  turns.append(asked, answer.element);
  turns.scrollTop = turns.scrollHeight;
  setStopper(new AbortController());
  try {
    const request = { model: picker.value, messages: [...messages, message] };
    for await (const chunk of streamChat(request, session, stopper.signal)) {
      if (chunk.id) markOwn(chunk.id);
      following(() => answer.take(chunk));
    }
    following(() => answer.end());
  } catch (error) {
    const isStopped = stopper.signal.aborted;
    answer.end(isStopped ? "stopped" : "cut short");
    const reason =
      error instanceof ApiError ? error.message : "The connection to the gateway was lost. Try again.";
    if (!isStopped) setText(byId("chat-error"), reason);
    if (answer.isEmpty && asked.isConnected) {
      // No reply arrived, so the message returns to the input box, to be edited and sent again.
      asked.remove();
      answer.element.remove();
      prompt.value = [text, prompt.value].filter(Boolean).join("\n");
      restoreImages(images);
      return;
    }
  } finally {
    setStopper(null);
  }
  messages.push(message, { role: "assistant", content: answer.text });
}

function contentOf(text, images) {
  if (!images.length) return text;
  const detail = byId("low-detail").control.checked ? "low" : "auto";
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url, detail } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

/** Apply a change and keep the end of the chat in view, unless the reader has scrolled away. */
function following(change) {
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}

function setStopper(next) {
  stopper = next;
  const [leaving, coming] = (next ? ["send", "stop"] : ["stop", "send"]).map(byId);
  if (document.activeElement === leaving) prompt.focus();
  [leaving.hidden, coming.hidden] = [true, false];
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
prompt.addEventListener("keydown", (event) => {
  if (event.key === "Escape") stopper?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => stopper.abort());
byId("new-chat").addEventListener("click", () => {
  clearChat();
  prompt.focus();
});
