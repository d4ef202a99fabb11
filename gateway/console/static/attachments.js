// Manages the images attached to the next message, which can be picked, pasted or dropped.

import { byId, html, set, setText } from "./dom.js";

const MAX_BYTES = 20 * 2 ** 20;

const list = byId("attachments");
let images = []; // Each is {name, url}, with the file in a data: URL.

export function takeImages() {
  const taken = images;
  putImages([]);
  return taken;
}

export function restoreImages(taken) {
  putImages([...taken, ...images]);
}

function putImages(next) {
  images = next;
  byId("low-detail").hidden = !images.length;
  list.replaceChildren(...images.map(thumbnail));
}

function thumbnail(image) {
  const remove = html("button", { type: "button", "aria-label": `Remove ${image.name}` }, "×");
  remove.addEventListener("click", () => {
    putImages(images.filter((other) => other !== image));
    byId("prompt").focus();
  });
  return html("li", {}, html("img", { src: image.url, alt: image.name }), remove);
}

async function attach(files) {
  const problems = [];
  for (const file of [...files]) {
    try {
      if (!file.type.startsWith("image/"))
        throw new Error("is not an image. Attach a PNG, JPEG or WebP file.");
      if (file.size > MAX_BYTES)
        throw new Error(`is over ${MAX_BYTES / 2 ** 20} MiB. Attach a smaller image.`);
      const url = await dataUrl(file);
      putImages([...images, { name: file.name, url }]);
    } catch (error) {
      problems.push(`${file.name} ${error.message}`);
    }
  }
  setText(byId("chat-error"), problems.join("\n"));
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("cannot be read. Attach it again."));
    reader.readAsDataURL(file);
  });
}

const hasFiles = (transfer) => transfer.types.includes("Files");
const showDropTarget = (isShown) => set(byId("chat"), { "data-dropping": isShown ? "" : null });

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = ""; // This lets the same file be picked again.
});

byId("chat").addEventListener("paste", (event) => {
  // Office programs copy text together with an image of it. The user means to paste the text.
  if (!hasFiles(event.clipboardData) || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach(event.clipboardData.files);
});

// The whole page accepts a drop. Otherwise a near miss would open the file and lose the chat.
document.addEventListener("dragover", (event) => {
  if (!hasFiles(event.dataTransfer)) return;
  event.preventDefault();
  showDropTarget(true);
});
document.addEventListener("dragleave", (event) => event.relatedTarget || showDropTarget(false));
document.addEventListener("drop", (event) => {
  showDropTarget(false);
  if (!hasFiles(event.dataTransfer)) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
