"""From text, token ids or a chat to the tokens and image spans that workers compute."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from families.chat import ROLES, ImagePart
from families.chat_template import load_chat_format
from families.description import Model
from families.images import decode_image, image_layout
from families.tokenizer import load_tokenizer, well_formed
from gateway.errors import quoted
from gateway.request import MAX_IMAGES, Chat, PromptSource, Text, TokenIds, check_token_ids
from mesh.errors import RequestError

# Up to this many characters take about a millisecond, which is not worth a thread.
INLINE_SIZE = 4096


@dataclass(frozen=True)
class PromptImage:
    part: ImagePart
    digest: bytes
    grid: tuple[int, ...]
    offset: int
    length: int


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    images: Sequence[PromptImage] = ()


class PromptBuilder:
    def __init__(self, model: Model, chat_template: Path | None = None) -> None:
        self._model = model
        self.tokenizer = load_tokenizer(model)
        self._chat_format = load_chat_format(model, self.tokenizer, chat_template)
        self._layout = image_layout(model)

    async def build(self, sources: Sequence[PromptSource]) -> list[Prompt]:
        """Long texts and all images are worked on in a thread, so that other streams keep flowing."""
        sizes = [_size(source) for source in sources]
        if max(sizes) > self._model.max_model_len * self.tokenizer.longest_token:
            raise RequestError(
                f"This model's maximum context length is {self._model.max_model_len} tokens, and the prompt "
                "is far longer. Shorten it.",
                param="messages" if isinstance(sources[0], Chat) else "prompt",
                code="context_length_exceeded",
            )
        has_images = any(isinstance(source, Chat) and any(_images(source)) for source in sources)
        if has_images or sum(sizes) > INLINE_SIZE:
            return [await asyncio.to_thread(self._build, source) for source in sources]
        return [self._build(source) for source in sources]

    def _build(self, source: PromptSource) -> Prompt:
        if isinstance(source, TokenIds):
            prompt, param = Prompt(source.token_ids), source.param
        elif isinstance(source, Text):
            token_ids = self.tokenizer.encode(well_formed(source.text), framed=source.framed)
            prompt, param = Prompt(token_ids), "prompt"
        else:
            prompt, param = self._build_chat(source), "messages"
        # A tokenizer may know more tokens than the model does.
        check_token_ids(param, prompt.token_ids, self._model.architecture.vocab_size)
        return prompt

    def _build_chat(self, chat: Chat) -> Prompt:
        name, images = self._model.name, list(_images(chat))
        if self._chat_format is None:
            raise _refusal(f"{name} has no chat template. Send a prompt, or serve it with --chat-template.")
        if not chat.messages:
            raise _refusal("`messages` is empty. Give at least one message.")
        for index, message in enumerate(chat.messages):
            if message.role not in ROLES:
                role = quoted(message.role)
                raise _refusal(f"`messages[{index}].role` is {role}. Give one of {', '.join(ROLES)}.")
        if images and self._layout is None:
            raise _refusal(f"{name} reads only text. Leave the images out, or serve a vision model.")
        if len(images) > MAX_IMAGES:
            raise _refusal(f"The chat has {len(images)} images. Send at most {MAX_IMAGES}.")
        token_ids = self._chat_format.encode(chat.messages, add_generation_prompt=chat.add_generation_prompt)
        return self._with_images(token_ids, images) if images else Prompt(token_ids)

    def _with_images(self, token_ids: list[int], parts: list[ImagePart]) -> Prompt:
        """Expand each image token. Only the chat format can have written one."""
        assert self._layout is not None
        image_token_id = self._model.architecture.image_token_id
        places = [place for place, token_id in enumerate(token_ids) if token_id == image_token_id]
        if len(places) != len(parts):
            raise _refusal(
                f"The chat template shows {len(places)} of the {len(parts)} images. Put them in user turns."
            )
        expanded: list[int] = []
        images: list[PromptImage] = []
        start = 0
        for number, (place, part) in enumerate(zip(places, parts, strict=True), 1):
            if part.detail not in ("auto", "high", "low"):
                raise _refusal(f"Image {number} has `detail` {quoted(part.detail)}. Give auto, high or low.")
            try:
                image = decode_image(part.data)
            except RequestError as error:
                raise _refusal(f"Image {number}: {error}") from error
            grid = self._layout.grid(image.size, part.detail)
            span = self.tokenizer.encode(self._layout.prompt(grid))
            expanded += token_ids[start:place]
            digest = self._layout.digest(image, part.detail)
            images.append(PromptImage(part, digest, grid, len(expanded), len(span)))
            expanded += span
            start = place + 1
        return Prompt(expanded + token_ids[start:], images)


def _images(chat: Chat) -> Iterator[ImagePart]:
    return (part for message in chat.messages for part in message.parts if isinstance(part, ImagePart))


def _size(source: PromptSource) -> int:
    """Characters or tokens. A message counts even when it is empty."""
    if isinstance(source, Chat):
        texts = (part for message in source.messages for part in message.parts if isinstance(part, str))
        return sum(map(len, texts)) + 16 * len(source.messages)
    return len(source.text if isinstance(source, Text) else source.token_ids)


def _refusal(reason: str) -> RequestError:
    return RequestError(reason, param="messages")
