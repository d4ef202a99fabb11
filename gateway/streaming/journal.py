"""Stores each resumable stream in Redis as a journal: the request's body, and the tokens of its reply.

The gateway that resumes a stream rebuilds everything else, including the text, from the body and the tokens.
A journal is one Redis list: an epoch number that identifies the current writer, a JournalHead, and then
JournalEntry messages. All but the epoch are encrypted. Resuming increases the epoch, so that the previous
writer's appends are refused once the new one has saved. A random fraction in the epoch decides between two
connections that resume at once.
"""

import asyncio
import contextlib
import hashlib
import logging
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, cast

from cryptography.exceptions import InvalidTag
from google.protobuf.message import DecodeError
from redis.exceptions import RedisError

from daybreak.v1.journal_pb2 import JournalEntry, JournalHead
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.errors import RequestError
from daybreak_core.mesh.node import REDIS_TIMEOUT_SECONDS, Node
from daybreak_core.tasks import discard
from gateway.errors import NotFoundError, UnavailableError, quoted
from gateway.streaming.journal_cipher import NONCE_BYTES, TAG_BYTES, JournalCipher
from gateway.streaming.output_processor import Choice, Delta

logger = logging.getLogger(__name__)

VERSION = 3
# A silent stream renews its journal this often, which also writes it again if Redis has lost it.
RENEW_SECONDS = 2
READ_SECONDS = 2.0
# A stream waits for a whole journal's write as long as that takes at the first rate. Retries of a failed
# whole write are slowed to the second rate.
WRITE_BYTES_PER_SECOND, RETRY_BYTES_PER_SECOND = 20e6, 1e5

SUPERSEDED, OUT_OF_STEP = -1, 0
# Appends items to a journal. `known` is how many items the writer expects the list to have after the epoch,
# or 0 to replace the list. The result is SUPERSEDED if the list has a later writer, and OUT_OF_STEP if the
# list is not as expected.
_APPEND = f"""
local key, epoch, known = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])
local current = tonumber(redis.call('LINDEX', key, 0)) or 0
if current > epoch then return {SUPERSEDED} end
if known == 0 then
    redis.call('UNLINK', key)
    redis.call('RPUSH', key, ARGV[1])
elseif current < epoch or redis.call('LLEN', key) ~= known + 1 then
    return {OUT_OF_STEP}
end
for i = 4, #ARGV do redis.call('RPUSH', key, ARGV[i]) end
return redis.call('EXPIRE', key, ARGV[3])
"""


class Journals:
    """Creates and loads journals: the records in Redis from which a client can resume a broken stream."""

    def __init__(self, node: Node, lifetime: int) -> None:
        self.node = node
        self.lifetime = lifetime + RENEW_SECONDS
        self.append = node.redis.register_script(_APPEND)

    def begin(self, tenant: str, form: str, body: bytes) -> "Journal":
        """Create the record from which a new stream can later be resumed. Nothing is written to Redis yet.

        `body` is the serialized request, and `form` names the API that can parse it.
        """
        request_id = secrets.token_hex(12)
        head = JournalHead(version=VERSION, form=form, body=body, created=int(time.time()))
        return Journal(self, request_id, self._key(tenant, request_id), head, epoch=1, entries=[])

    async def find(self, tenant: str, request_id: str) -> "Journal":
        """Load a stream's saved request and tokens from Redis, in order to resume the stream.

        Raises NotFoundError if there is no such stream, UnavailableError if Redis is unreachable, and
        RequestError if the stream cannot be decrypted or is from another release. The tenant is part of the
        Redis key, so another tenant's stream looks the same as an expired one.

        The previous connection is locked out only when the returned journal is first saved.
        """
        key, items = self._key(tenant, request_id), []
        try:
            if re.fullmatch("[0-9a-f]{24}", request_id):
                items = await self.node.ask_redis(
                    lambda: cast(Any, self.node.redis.lrange(key, 0, -1)), READ_SECONDS
                )
        except RedisError as error:
            message = "Streams cannot be resumed while Redis is away. Try again in a moment."
            raise UnavailableError(message, "redis_away") from error
        if not items:
            raise NotFoundError(
                f"There is no stream {quoted(request_id)} to resume: it was not `resumable`, has expired, "
                "or is another tenant's. Send the request again with its seed.",
                code="stream_not_found",
            )
        cipher = JournalCipher(self.node.mesh_token, key)
        with contextlib.suppress(InvalidTag, DecodeError, ValueError):
            first, *entries = (cipher.decrypt(position, item) for position, item in enumerate(items[1:]))
            if (head := JournalHead.FromString(first)).version == VERSION:
                logger.info("Resuming request %s.", request_id)
                epoch = int(float(items[0])) + 1 + secrets.randbits(32) / 2**32
                return Journal(self, request_id, key, head, epoch, entries)
        raise RequestError(
            "This stream was kept by another release of Daybreak or under another mesh token, or is damaged. "
            "Send the request again with its seed."
        )

    def _key(self, tenant: str, request_id: str) -> str:
        return f"{self.node.key_prefix}stream:{tenant}:{request_id}"


class Journal:
    """Saves one stream's request and generated tokens in Redis, so that any gateway can resume the stream.

    A copy of all entries stays in memory. If Redis is unreachable, the stream goes on and is saved later.
    """

    def __init__(
        self,
        store: Journals,
        request_id: str,
        key: str,
        head: JournalHead,
        epoch: float,
        entries: list[bytes],
    ) -> None:
        self.request_id = request_id
        self.head = head
        self._store, self._key, self._epoch, self._entries = store, key, epoch, entries
        self._cipher = JournalCipher(store.node.mesh_token, key)
        self._written: int | None = None  # How many entries Redis has. None if it may not have the head.
        self._saving = asyncio.Lock()
        self._writing: asyncio.Task[None] | None = None
        self._is_superseded = False
        self.has_been_saved = False  # Whether `save` has been called on this connection.
        # The `id` of each recorded list of prompt logprobs. A prompt's choices share one, recorded once.
        self._recorded_prompts: set[int] = set()

    @property
    def is_resumed(self) -> bool:
        """Whether this connection resumes an earlier stream, as opposed to having started the stream."""
        return self._epoch > 1

    @property
    def size(self) -> int:
        """The approximate number of bytes that the journal takes in Redis."""
        overhead = (NONCE_BYTES + TAG_BYTES) * len(self._entries)
        return len(self.head.body) + sum(map(len, self._entries)) + overhead

    def bind(self, choices: Sequence[Choice], model: str, revision: str, max_model_len: int) -> None:
        """Record a new stream's seed, model, revision and context length, and a digest of its inputs.

        For a resumed stream, compare the digest instead, and raise RequestError if the tokenized prompts,
        sampling parameters or constraints differ from those of the original request.
        """
        digest = hashlib.sha256(choices[0].sampling.SerializeToString(deterministic=True))
        digest.update(choices[0].constraints.message.SerializeToString(deterministic=True))
        for prompt in {id(choice.prompt): choice.prompt for choice in choices}.values():
            digest.update(prompt.digest())
        head = self.head
        if not self.is_resumed:
            head.seed, head.digest = choices[0].sampling.seed, digest.digest()
            head.model, head.revision, head.max_model_len = model, revision, max_model_len
        elif head.digest != digest.digest():
            raise RequestError(
                "This gateway reads the stream's request differently: it has another model or chat template, "
                "or an image at a URL has changed. Send the request again."
            )

    def entries(self) -> Iterator[JournalEntry]:
        return map(JournalEntry.FromString, self._entries)

    def record(self, delta: Delta, cached_tokens: int | None) -> None:
        """Append a delta's tokens and logprobs in memory. `save` writes them to Redis.

        A choice's first delta also records `cached_tokens`, the prompt's prefix cache hit, for which None
        counts as 0. A prompt's logprobs are recorded only once for all of its choices.
        """
        update = SequenceUpdate(
            offset=delta.offset,
            token_ids=delta.token_ids,
            logprobs=delta.logprobs,
            finish_reason=delta.finish_reason or "",
        )
        if delta.offset == 0:
            if delta.prompt_logprobs and id(delta.prompt_logprobs) not in self._recorded_prompts:
                self._recorded_prompts.add(id(delta.prompt_logprobs))
                update.prompt_logprobs.extend(delta.prompt_logprobs)
            update.prompt_logprobs_offset, update.cached_tokens = 1, cached_tokens or 0
        self._entries.append(JournalEntry(index=delta.index, update=update).SerializeToString())

    async def save(self) -> None:
        """Write the new entries to Redis, unless Redis is unreachable or an earlier write is still running.

        This also renews the journal's expiry, and rewrites it whole if Redis has lost it. The wait is
        limited: a slow write finishes in the background, and Redis errors are not raised. Raises
        UnavailableError once another connection has resumed the stream.
        """
        self.has_been_saved = True
        async with self._saving:
            if not self._store.node.members.redis_away and (self._writing is None or self._writing.done()):
                size = self.size if self._written is None else 0
                self._writing = asyncio.create_task(self._write())
                self._writing.add_done_callback(discard)
                await asyncio.wait(
                    [self._writing], timeout=REDIS_TIMEOUT_SECONDS + size / WRITE_BYTES_PER_SECOND
                )
        if self._is_superseded:
            raise UnavailableError("The stream was resumed over another connection.", "resumed_elsewhere")

    async def _write(self) -> None:
        try:
            while (outcome := await self._append()) == OUT_OF_STEP:
                self._written = None
            self._is_superseded = outcome == SUPERSEDED
        except RedisError:
            await asyncio.sleep(self.size / RETRY_BYTES_PER_SECOND if self._written is None else 0)

    async def _append(self) -> int:
        count, written = len(self._entries), self._written
        items = (
            [self.head.SerializeToString(), *self._entries] if written is None else self._entries[written:]
        )
        known = 0 if written is None else written + 1
        encrypted = (self._cipher.encrypt(position, item) for position, item in enumerate(items, known))
        arguments: tuple[float | bytes, ...] = (self._epoch, known, self._store.lifetime, *encrypted)
        outcome = int(await self._store.append([self._key], arguments))
        self._written = count
        return outcome
