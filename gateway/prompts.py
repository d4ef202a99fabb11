"""From text, token ids or a chat to the tokens and image spans that workers compute."""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from daybreak.v1 import sequence_pb2
from families.chat import Chat, EncodedChat, ImagePart
from families.chat_template import load_chat_format
from families.description import Model
from families.images import decode_image, image_layout
from families.reply_formats import CALL_FORMATS, THINKING_FORMATS
from families.spellings import well_formed
from families.tokenizer import load_tokenizer
from gateway.chat_rules import checked
from gateway.errors import quoted
from gateway.request import MAX_IMAGES, PromptSource, Text, TokenIds, check_token_ids
from mesh.errors import RequestError

# Up to this many characters take about a millisecond, which is not worth a thread.
INLINE_SIZE = 4096
# A thread gives up the GIL only between two calls into C, so each call gets at most this much.
SLICE_SIZE = 32_768
HUGE_SIZE = 2**20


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
    # The same tokens, converted once and off the event loop. Each attempt at each choice copies it.
    message: sequence_pb2.Sequence = field(default_factory=sequence_pb2.Sequence, repr=False, compare=False)

    def digest(self) -> bytes:
        images = b"".join(image.digest for image in self.images)
        return hashlib.sha256(self.message.SerializeToString() + images).digest()


class PromptBuilder:
    def __init__(
        self,
        model: Model,
        chat_template: Path | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._model = model
        self.tokenizer = load_tokenizer(model)
        calls = CALL_FORMATS[tool_call_parser] if tool_call_parser else None
        self.chat_format = load_chat_format(model, self.tokenizer, chat_template, calls)
        if self.chat_format and reasoning_parser:
            self.chat_format.thinking = THINKING_FORMATS[reasoning_parser]
        self._layout = image_layout(model)

    async def build(self, sources: Sequence[PromptSource]) -> list[Prompt]:
        """Long texts and all images are worked on in a thread, so that other streams keep flowing."""
        sizes = [_size(source) for source in sources]
        if max(sizes) > self._model.max_model_len * self.tokenizer.longest_token:
            raise self._far_too_long(sources[0])
        unmeasured = (isinstance(s, Chat) and (_extras(s) or s.images()) for s in sources)
        if sum(sizes) > INLINE_SIZE or any(unmeasured):
            return [await asyncio.to_thread(self._build, source) for source in sources]
        return [self._build(source) for source in sources]

    def _far_too_long(self, source: PromptSource) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._model.max_model_len} tokens, and the prompt "
            "is far longer. Shorten it.",
            param="messages" if isinstance(source, Chat) else "prompt",
            code="context_length_exceeded",
        )

    def _check_huge(self, source: Chat | Text) -> None:
        """Tokenizing at once can take 200 bytes a token, so a huge text is first counted in slices."""
        allowed = max(2 * self._model.max_model_len, HUGE_SIZE)
        extras = json.dumps(_extras(source), ensure_ascii=False) if isinstance(source, Chat) else ""
        if _size(source) + len(extras) <= allowed:
            return
        texts = [source.text] if isinstance(source, Text) else (t for m in source.messages for t in m.texts())
        for text in chain([extras], texts):
            for start in range(0, len(text), SLICE_SIZE):
                allowed -= len(self.tokenizer.encode(well_formed(text[start : start + SLICE_SIZE])))
                if allowed < 0:
                    raise self._far_too_long(source)

    def _build(self, source: PromptSource) -> Prompt:
        if not isinstance(source, TokenIds):
            self._check_huge(source)
        if isinstance(source, TokenIds):
            prompt, param = Prompt(source.token_ids), source.param
        elif isinstance(source, Text):
            token_ids = self.tokenizer.encode(well_formed(source.text), framed=source.framed)
            prompt, param = Prompt(token_ids), "prompt"
        else:
            prompt, param = self._build_chat(source), "messages"
        # A tokenizer may know more tokens than the model does.
        for start in range(0, len(prompt.token_ids), SLICE_SIZE):
            piece = prompt.token_ids[start : start + SLICE_SIZE]
            check_token_ids(param, piece, self._model.architecture.vocab_size)
            prompt.message.token_ids.extend(piece)
        return prompt

    def _build_chat(self, chat: Chat) -> Prompt:
        name, images = self._model.name, chat.images()
        if self.chat_format is None:
            raise _refusal(f"{name} has no chat template. Send a prompt, or serve it with --chat-template.")
        if images and self._layout is None:
            raise _refusal(f"{name} reads only text. Leave the images out, or serve a vision model.")
        if len(images) > MAX_IMAGES:
            raise _refusal(f"The chat has {len(images)} images. Send at most {MAX_IMAGES}.")
        try:
            encoded = self.chat_format.encode(checked(chat))
        except RecursionError:
            raise _refusal("The JSON of a tool or of a call is nested too deeply. Flatten it.") from None
        return self._with_images(encoded) if images else Prompt(encoded.token_ids)

    def _with_images(self, encoded: EncodedChat) -> Prompt:
        """Expand each image token. Only the chat format can have written one."""
        assert self._layout is not None and self.chat_format is not None
        token_ids, parts = encoded.token_ids, encoded.images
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
            if part.detail not in ("auto", "high", "original", "low"):
                raise _refusal(f"Image {number} has `detail` {quoted(part.detail)}. Give auto, high or low.")
            try:
                image = decode_image(part.data)
            except RequestError as error:
                raise _refusal(f"Image {number}: {error}") from error
            grid = self._layout.grid(image.size, part.detail)
            span = self.chat_format.frame_image(self._layout.tokens(grid, self.tokenizer), image.size)
            expanded += token_ids[start:place]
            digest = self._layout.digest(image, part.detail)
            images.append(PromptImage(part, digest, grid, len(expanded), len(span)))
            expanded += span
            start = place + 1
        return Prompt(expanded + token_ids[start:], images)


def _size(source: PromptSource) -> int:
    """Characters or tokens. A message counts even when it is empty."""
    if isinstance(source, Chat):
        return sum(16 + sum(map(len, message.texts())) for message in source.messages)
    return len(source.text if isinstance(source, Text) else source.token_ids)


def _extras(chat: Chat) -> list[object]:
    """What may reach the prompt besides the messages."""
    return [value for value in (chat.tools, chat.template_kwargs, chat.response_format) if value]


def _refusal(reason: str) -> RequestError:
    return RequestError(reason, param="messages")
