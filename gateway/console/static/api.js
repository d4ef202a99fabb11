// Calls the gateway. The API key is sent in a header, and is stored only until the tab closes.

import { memory } from "./memory.js";

const TIMEOUT_MS = 6000;
const MAX_KEY_LENGTH = 4096;

// The storage name includes the path, since a proxy may serve several gateways from one host.
export const apiKey = memory("sessionStorage", `daybreak.key ${location.pathname}`);

/** Return whether the text fits in a header. If not, a call would fail before the key is checked. */
export const couldBeKey = (text) => text.length <= MAX_KEY_LENGTH && !/\p{Cc}/u.test(text);

/** Reports that the gateway answered with an error. Any other exception means that it did not answer. */
export class ApiError extends Error {
  constructor(status, body) {
    super(body?.error?.message ?? `The gateway answered with HTTP ${status}. Try again.`);
    this.status = status;
  }
}

async function call(path, { headers = {}, ...options }) {
  // A header holds bytes, so the key is encoded as UTF-8, which is what the gateway compares.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey.get()));
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { cache: "no-store", headers, ...options });
  if (!response.ok) throw new ApiError(response.status, await response.json().catch(() => null));
  return response;
}

export async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
}

/** Yield a chat completion's chunks, and `{progress}` while a long prompt is being prefilled. */
export async function* streamChat(request, session, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json", "x-session-id": session },
    body: JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (line.startsWith(": progress ")) yield { progress: JSON.parse(line.slice(": progress ".length)) };
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ApiError(response.status, chunk);
    yield chunk;
  }
  throw new Error("The stream ended early.");
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
