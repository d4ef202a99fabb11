"""Builds prompts: turns text, token ids or a chat into the tokens and image spans that workers compute."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from daybreak.v1 import sequence_pb2
from daybreak.v1.inference_pb2 import TokenLogprobs
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import load_image_processor
from daybreak_core.cancellation import raise_if_cancelled, run_cancellable
from daybreak_core.chat.messages import Chat, EncodedChat, ImagePart
from daybreak_core.chat.parsers.formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from daybreak_core.chat.template import load_chat_format
from daybreak_core.errors import RequestError
from daybreak_core.images.base import decode_image, stored_size
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from gateway.admission.tenant_limiter import TenantPermit
from gateway.errors import quoted
from gateway.requests.chat_rules import validate_chat
from gateway.requests.limits import MAX_IMAGES
from gateway.requests.prompt_length import SLICE_SIZE, LengthCheck, PromptCosts
from gateway.requests.request import PromptSource, TextPrompt, TokensPrompt, check_token_ids

# Up to this many characters take about a millisecond, which is not worth a thread.
INLINE_SIZE = 4096
# A prompt of up to this many tokens is tokenized even if it cannot fit, so that the error gives its length.
MAX_MEASURED_TOKENS = 16_384
# A prompt that is only counted may have this many tokens, or twice the context if that is more.
MAX_COUNTED_TOKENS = 2**20

T = TypeVar("T")


@dataclass(frozen=True)
class LengthLimits:
    """Holds the model's context length, and two length checks for the prompts of one request.

    `reply_tokens` returns how many tokens may be generated after a prompt, and rejects a prompt that leaves
    too little room. `check_total` rejects a request whose echoed prompts or prompt logprobs would make the
    response too large.
    """

    max_model_len: int
    # Takes a prompt's length, and returns how many tokens its reply may have. Raises RequestError if too few.
    reply_tokens: Callable[[int], int]
    # Takes a lower bound on the tokens of all the request's prompts, and raises RequestError if too many.
    check_total: Callable[[float], None]


@dataclass(frozen=True)
class PromptImage:
    """Describes one image of a prompt, whose placeholder tokens are `token_ids[offset : offset + length]`."""

    part: ImagePart
    digest: bytes
    grid: tuple[int, ...]
    offset: int
    length: int


@dataclass(frozen=True)
class Prompt:
    """Holds one tokenized prompt with its images. All `n` outputs for the prompt share this object."""

    token_ids: Sequence[int]
    images: Sequence[PromptImage] = ()
    # The tokens as a protobuf message, made once and off the event loop, with the digest of the cache salt.
    message: sequence_pb2.Sequence = field(default_factory=sequence_pb2.Sequence, repr=False, compare=False)
    # The log-probabilities of its tokens, as far as workers have reported them for any of its choices.
    logprobs: list[TokenLogprobs] = field(default_factory=list, repr=False, compare=False)

    def digest(self) -> bytes:
        """Return a hash of the prompt's tokens, images and cache salt."""
        return self._digest

    @cached_property
    def _digest(self) -> bytes:
        images = b"".join(image.digest for image in self.images)
        return hashlib.sha256(self.message.SerializeToString() + images).digest()


class PromptBuilder:
    """Renders chats with one model's chat template, tokenizes text, and expands images into tokens."""

    def __init__(
        self,
        model: Model,
        chat_template: Path | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._model = model
        self.tokenizer = load_tokenizer(model)
        calls = TOOL_CALL_FORMATS[tool_call_parser] if tool_call_parser else None
        self.chat_format = load_chat_format(model, self.tokenizer, chat_template, calls)
        if self.chat_format and reasoning_parser:
            self.chat_format.reasoning_format = REASONING_FORMATS[reasoning_parser]
        self._layout = load_image_processor(model)
        self._costs = PromptCosts(self.tokenizer, model.architecture.vocab_size, self.chat_format)

    async def build(
        self,
        sources: Sequence[PromptSource],
        permit: TenantPermit | None = None,
        limits: LengthLimits | None = None,
        cache_salt: bytes = b"",
    ) -> list[Prompt]:
        """Turn each of `sources` (a chat, a text or token ids) into a tokenized `Prompt`.

        Raises RequestError for an invalid prompt and, with `limits`, for one that does not fit the context.
        Without `limits`, a prompt may have about MAX_COUNTED_TOKENS tokens, or twice the context if that is
        more. `cache_salt` is the digest that each prompt's message carries.

        Long prompts, and chats with images, tools, template arguments or a JSON format, are processed in a
        thread, so that they do not stall other streams. `permit` counts that thread against the tenant's
        limit.
        """
        work = partial(self._build_all, sources, limits, cache_salt)
        chats = [source for source in sources if isinstance(source, Chat)]
        is_large = (permit is not None and permit.is_large) or any(chat.images() for chat in chats)
        if not (is_large or sum(map(_size, sources)) > INLINE_SIZE or any(map(_has_extras, chats))):
            return work()
        return await (permit.run(work, is_large=is_large) if permit else run_cancellable(work))

    def _build_all(
        self, sources: Sequence[PromptSource], limits: LengthLimits | None, cache_salt: bytes
    ) -> list[Prompt]:
        """Tokenize all `sources` in the calling thread, and return the prompts in the same order.

        The cheap length checks run first, and then the longest prompt, so that a bad request fails early.
        """
        sources = [self._checked_chat(each) if isinstance(each, Chat) else each for each in sources]
        lengths: list[float] = []  # Each is a lower bound until its prompt is built.
        check_total = limits.check_total if limits else lambda _: None
        for source in sources:
            lengths.append(self._fewest_prompt_tokens(source, limits))
            check_total(sum(lengths))
        prompts: dict[int, Prompt] = {}
        for index in sorted(range(len(sources)), key=lambda index: -_size(sources[index])):
            prompts[index] = self._build(sources[index], limits, cache_salt)
            lengths[index] = len(prompts[index].token_ids)
            check_total(sum(lengths))
        return [prompts[index] for index in range(len(sources))]

    def _fewest_prompt_tokens(self, source: PromptSource, limits: LengthLimits | None) -> float:
        """Return a lower bound on a prompt's token count, without tokenizing the prompt.

        Raises RequestError if the bound already exceeds the context length (at least MAX_MEASURED_TOKENS) or,
        without `limits`, the limit on counted tokens. Token ids are also checked to leave room for the reply.
        """
        length = self._length_check(source, limits)
        if isinstance(source, Chat):
            length.add_chat(source)
        elif isinstance(source, TextPrompt):
            length.add_text(source.text)
        else:
            if limits:
                limits.reply_tokens(len(source.token_ids))
            length.add_tokens(len(source.token_ids))
        return length.tokens

    def _length_check(self, source: PromptSource, limits: LengthLimits | None) -> LengthCheck:
        param = "messages" if isinstance(source, Chat) else "prompt"
        if limits:
            max_tokens = max(limits.max_model_len, MAX_MEASURED_TOKENS)
            limit = f"This model's maximum context length is {limits.max_model_len} tokens"
        else:
            max_tokens = max(2 * self._model.max_model_len, MAX_COUNTED_TOKENS)
            limit = f"At most {max_tokens:,} tokens can be counted"
        return LengthCheck(self._costs, max_tokens, f"{limit}, and the prompt is longer. Shorten it.", param)

    def _build(self, source: PromptSource, limits: LengthLimits | None, cache_salt: bytes) -> Prompt:
        if isinstance(source, TokensPrompt):
            prompt, param = Prompt(source.token_ids), source.param
        elif isinstance(source, TextPrompt):
            self._length_check(source, limits).add_final_text(source.text)
            token_ids = self.tokenizer.encode(
                well_formed(source.text), add_special_tokens=source.add_special_tokens
            )
            prompt, param = Prompt(token_ids), "prompt"
        else:
            prompt, param = self._build_chat(source, self._length_check(source, limits), limits), "messages"
        if limits:
            limits.reply_tokens(len(prompt.token_ids))
        prompt.message.cache_salt = cache_salt
        # A tokenizer may know more tokens than the model does.
        for start in range(0, len(prompt.token_ids), SLICE_SIZE):
            raise_if_cancelled()
            piece = prompt.token_ids[start : start + SLICE_SIZE]
            check_token_ids(param, piece, self._model.architecture.vocab_size)
            prompt.message.token_ids.extend(piece)
        return prompt

    def _checked_chat(self, chat: Chat) -> Chat:
        name, images = self._model.name, chat.images()
        if self.chat_format is None:
            raise _chat_error(
                f"{name} has no chat template. Send a prompt, or serve it with --chat-template."
            )
        if images and self._layout is None:
            raise _chat_error(f"{name} reads only text. Leave the images out, or serve a vision model.")
        if len(images) > MAX_IMAGES:
            raise _chat_error(f"The chat has {len(images)} images. Send at most {MAX_IMAGES}.")
        return validate_chat(chat)

    def _build_chat(self, chat: Chat, length: LengthCheck, limits: LengthLimits | None) -> Prompt:
        assert self.chat_format is not None
        try:
            encoded = self.chat_format.encode(chat, length.add_final_text)
        except RecursionError:
            raise _chat_error("The JSON of a tool or of a call is nested too deeply. Flatten it.") from None
        return self._with_images(encoded, limits) if chat.images() else Prompt(encoded.token_ids)

    def _with_images(self, encoded: EncodedChat, limits: LengthLimits | None) -> Prompt:
        """Return the prompt with each image's one placeholder token expanded to all of that image's tokens.

        Every placeholder comes from the chat template, since a client's text cannot produce that token.
        """
        token_ids, parts = encoded.token_ids, encoded.images
        image_token_id = self._model.architecture.image_token_id
        indexes = [index for index, token_id in enumerate(token_ids) if token_id == image_token_id]
        if len(indexes) != len(parts):
            raise _chat_error(
                f"The chat template shows {len(indexes)} of the {len(parts)} images. Put them in user turns."
            )
        # Count from the images' headers alone, so that no pixel is decoded for a prompt that cannot fit.
        image_tokens = sum(_for_each_image(parts, self._fewest_tokens))
        if limits:
            limits.reply_tokens(len(token_ids) - len(parts) + image_tokens)
        expanded: list[int] = []
        images: list[PromptImage] = []
        start = 0
        for index, part, (size, digest) in zip(
            indexes, parts, _for_each_image(parts, self._decode), strict=True
        ):
            grid, span = self._lay_out(size, part.detail)
            expanded += token_ids[start:index]
            images.append(PromptImage(part, digest, grid, len(expanded), len(span)))
            expanded += span
            start = index + 1
        return Prompt(expanded + token_ids[start:], images)

    def _fewest_tokens(self, part: ImagePart) -> int:
        """Return a lower bound on an image's token count from its header, without decoding the pixels.

        Both orientations are tried, because a PNG may store its rotation after the pixel data. Raises
        RequestError if the image's `detail` is unknown.
        """
        if part.detail not in ("auto", "high", "original", "low"):
            raise _chat_error(f"It has `detail` {quoted(part.detail)}. Give auto, high or low.")
        width, height = stored_size(part.data)
        return min(len(self._lay_out(size, part.detail)[1]) for size in ((width, height), (height, width)))

    def _decode(self, part: ImagePart) -> tuple[tuple[int, int], bytes]:
        """Decode an image, and return its (width, height) after EXIF rotation and its content hash.

        The pixels are not kept, so only one decoded image of a prompt is in memory at a time.
        """
        assert self._layout is not None
        image = decode_image(part.data)
        return image.size, self._layout.digest(image, part.detail)

    def _lay_out(self, size: tuple[int, int], detail: str) -> tuple[tuple[int, ...], list[int]]:
        """Return an image's grid of patches or tiles, and its token ids. `size` is (width, height)."""
        assert self._layout is not None and self.chat_format is not None
        grid = self._layout.grid(size, detail)
        return grid, self.chat_format.wrap_image_tokens(self._layout.tokens(grid, self.tokenizer), size)


def _for_each_image(parts: Sequence[ImagePart], work: Callable[[ImagePart], T]) -> list[T]:
    """Return `work(image)` for each image in `parts`, computing the result only once for duplicates.

    A RequestError from `work` is raised again with the image's number in its message.
    """
    results: dict[ImagePart, T] = {}
    for number, part in enumerate(parts, 1):
        try:
            if part not in results:
                results[part] = work(part)
        except RequestError as error:
            raise _chat_error(f"Image {number}: {error}") from error
    return [results[part] for part in parts]


def _size(source: PromptSource) -> int:
    """Return a prompt's rough size, in characters of text or in token ids. Each chat message adds 16."""
    if isinstance(source, Chat):
        return sum(16 + sum(map(len, message.texts())) for message in source.messages)
    return len(source.text if isinstance(source, TextPrompt) else source.token_ids)


def _has_extras(chat: Chat) -> bool:
    """Return whether the chat has more than messages to render: tools, template arguments or a format."""
    return bool(chat.tools or chat.template_kwargs or chat.response_format)


def _chat_error(reason: str) -> RequestError:
    return RequestError(reason, param="messages")
