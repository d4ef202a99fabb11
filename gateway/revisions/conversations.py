"""Which conversation a request belongs to, and which revision that conversation has."""

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, Self, cast

from redis.exceptions import RedisError

from daybreak_core.chat.messages import Chat, ImagePart
from daybreak_core.mesh.node import Node
from gateway.requests.request import Request

# Of a chat's first reply, so many last characters tell it from others that opened alike. It is the end
# that clients send back unchanged, since thinking comes first.
ENDING_LENGTH = 24
LOCAL_PINS = 200_000
RESTORE_SLICE = 1000
# Gateways renew the pins every second while a rollout needs them.
LIFETIME_SECONDS = 120

_CLAIM = f"""
local pins, key, fallback, proposal, replaces = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4] == '1'
local before = redis.call('HGET', pins, key)
if before and not replaces then return {{before, 0}} end
local pin = redis.call('HGET', pins, fallback) or proposal
redis.call('HSET', pins, key, pin)
redis.call('EXPIRE', pins, {LIFETIME_SECONDS})
return {{pin, before and 0 or 1}}
"""


@dataclass(frozen=True)
class Conversation:
    key: bytes
    # It has an assistant's turn, so it began before this request.
    has_history: bool
    # Without a session: the key of its first turn, which all chats that open alike share.
    opening: bytes = b""

    @classmethod
    def of(cls, tenant: str, session: str, request: Request) -> Self | None:
        """None for a bare prompt with no session, which stands alone."""
        messages = chat.messages if isinstance(chat := request.prompts[0], Chat) else ()
        first_turn = list(takewhile(lambda message: message.role != "assistant", messages))
        has_history = len(first_turn) < len(messages)
        if session:
            return cls(_digest(("session", tenant, session)), has_history)
        if not messages:
            return None
        opening = _digest(("chat", tenant, *(part for message in first_turn for part in message.parts)))
        if not has_history:
            return cls(opening, has_history, opening)
        reply = "".join(part for part in messages[len(first_turn)].parts if isinstance(part, str))
        return cls(opening, has_history, opening).answered(reply)

    @property
    def is_opening(self) -> bool:
        return self.key == self.opening

    def answered(self, reply: str) -> Self:
        """The chat that goes on from this opening and this first reply."""
        return type(self)(_digest((self.opening.hex(), reply.strip()[-ENDING_LENGTH:])), True, self.opening)


@dataclass(frozen=True)
class Pin:
    revision: str
    # The canary's share when the conversation drew its revision. 0 if it did not draw.
    share: float = 0

    def encode(self) -> bytes:
        return f"{self.revision} {self.share!r}".encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        revision, share = data.decode().split()
        return cls(revision, float(share))


class Pins:
    """One rollout's, in Redis. This gateway's copies serve while Redis is away, and refill an empty one."""

    def __init__(self, node: Node, rollout: str) -> None:
        self._node = node
        self._key = f"{node.key_prefix}rollout:{rollout}:pins"
        self._claim = node.redis.register_script(_CLAIM)
        self._copies: OrderedDict[bytes, Pin] = OrderedDict()
        self._is_behind = False

    async def claim(self, conversation: Conversation, proposal: Pin) -> tuple[Pin, bool]:
        """Its pin, which is `proposal` if it had none, and whether this is the first that is seen of it."""
        key, is_opening = conversation.key, conversation.is_opening
        if (known := self._copies.get(key)) and not is_opening:
            self._copies.move_to_end(key)
            return known, False
        fallback = b"" if is_opening else conversation.opening
        pin, is_new = self._copies.get(fallback, proposal), known is None
        try:
            arguments = (key, fallback, pin.encode(), int(is_opening))
            stored, is_new = await self._node.ask_redis(lambda: self._claim([self._key], arguments))
            with contextlib.suppress(ValueError):
                pin = Pin.decode(stored)
        except RedisError:
            self._is_behind = True
        self._copies[key] = pin
        if len(self._copies) > LOCAL_PINS:
            self._copies.popitem(last=False)
        return pin, bool(is_new)

    async def renew(self) -> None:
        """A field with this gateway's id tells whether Redis still has what the gateway wrote."""
        async with self._node.redis.pipeline() as pipeline:
            pipeline.hsetnx(self._key, self._node.id, "")
            pipeline.expire(self._key, LIFETIME_SECONDS)
            was_lost, _ = await pipeline.execute()
        self._is_behind |= bool(was_lost)
        if self._is_behind:
            copies = iter(list(self._copies.items()))
            while some := {key: pin.encode() for key, pin in islice(copies, RESTORE_SLICE)}:
                await cast(Any, self._node.redis).hset(self._key, mapping=some)
            self._is_behind = False


def _digest(parts: Iterable[str | ImagePart]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="replace") if isinstance(part, str) else part.data or part.url.encode()
        digest.update(len(data).to_bytes(8) + data)
    return digest.digest()[:16]
