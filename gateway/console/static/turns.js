// Renders the chat's messages as plain text.

import { html, set, setText } from "./dom.js";
import { count, duration, joined, percent, plural } from "./format.js";

export function question(text, images) {
  const thumbnails = images.map(({ name, url }) => html("img", { src: url, alt: name }));
  return html(
    "article",
    { class: "question", "aria-label": "You" },
    ...thumbnails,
    text && html("p", { dir: "auto" }, text),
  );
}

/** Shows a reply as it streams, and then its timings as this browser measured them. */
export class Answer {
  #body = html("p", { dir: "auto" });
  #reasoningText = html("p", { dir: "auto" });
  #reasoning = html("details", { hidden: "" }, html("summary", {}, "Reasoning"), this.#reasoningText);
  #footer = html("footer");
  #sentAt = performance.now();
  #firstAt = null;
  #usage = null;
  #finish = null;

  // aria-busy keeps a screen reader from reading each token.
  element = html(
    "article",
    { class: "answer", "aria-label": "Model", "aria-busy": true },
    this.#reasoning,
    this.#body,
    this.#footer,
  );
  text = "";

  get isEmpty() {
    return this.#firstAt == null;
  }

  take({ progress, choices = [], usage }) {
    const read = progress && percent(progress.computed_tokens / progress.prompt_tokens);
    setText(this.#footer, progress ? `Reading the prompt: ${read}` : "");
    this.#usage = usage ?? this.#usage;
    for (const { delta, finish_reason: finish } of choices) {
      this.#firstAt ??= performance.now();
      this.#finish = finish;
      if (delta.reasoning) {
        this.#reasoning.hidden = false;
        this.#reasoningText.append(delta.reasoning);
      }
      if (delta.content) {
        this.#body.append(this.text.trim() ? delta.content : delta.content.trimStart());
        this.text += delta.content;
      }
    }
  }

  end(remark = this.#finish === "length" && "reached the length limit") {
    const {
      prompt_tokens: prompt,
      completion_tokens: tokens,
      prompt_tokens_details: details,
    } = this.#usage ?? {};
    const seconds = (performance.now() - this.#firstAt) / 1000;
    const figures = this.#usage && [
      `${duration((this.#firstAt - this.#sentAt) / 1000)} to first token`,
      tokens > 1 && seconds > 0.1 ? `${count((tokens - 1) / seconds)} tok/s` : plural(tokens, "token"),
      details.cached_tokens && `${percent(details.cached_tokens / prompt)} cached`,
    ];
    setText(this.#footer, joined(...(figures ?? []), remark));
    set(this.element, { "aria-busy": null });
  }
}
