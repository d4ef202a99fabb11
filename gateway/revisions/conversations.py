"""Implements sticky sessions, which keep all turns of a conversation on one revision during a rollout."""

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
from gateway.requests.request import GenerationRequest

# Chats with the same first turn are told apart by this many characters at the end of their first reply.
# Clients send the end back unchanged, whereas they may strip the reasoning at the start.
ENDING_LENGTH = 24
MAX_LOCAL_SESSIONS = 200_000
RESTORE_BATCH_SIZE = 1000
# Gateways renew the sticky sessions every second while a rollout needs them.
LIFETIME_SECONDS = 120

# Returns a conversation's sticky session, and whether it is new. A conversation that has none inherits that
# of its first turn, or else gets the proposed one.
_CLAIM = f"""
local sessions, key, fallback, proposal, replaces = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4] == '1'
local before = redis.call('HGET', sessions, key)
if before and not replaces then return {{before, 0}} end
local session = redis.call('HGET', sessions, fallback) or proposal
redis.call('HSET', sessions, key, session)
redis.call('EXPIRE', sessions, {LIFETIME_SECONDS})
return {{session, before and 0 or 1}}
"""


@dataclass(frozen=True)
class Conversation:
    """Identifies a conversation by its session id, or else by a digest of its first turn and first reply."""

    key: bytes
    # Whether the chat has an assistant's turn, and so began before this request.
    has_history: bool
    # For a chat with no session id: the key of its first turn, which all chats that begin alike share.
    first_turn_key: bytes = b""

    @classmethod
    def of(cls, tenant: str, session: str, request: GenerationRequest) -> Self | None:
        """Identify the conversation that a request belongs to, by its `session` id or else by its messages.

        Returns None for a request that has neither, such as a plain completion.
        """
        messages = chat.messages if isinstance(chat := request.prompts[0], Chat) else ()
        first_turn = list(takewhile(lambda message: message.role != "assistant", messages))
        has_history = len(first_turn) < len(messages)
        if session:
            return cls(_digest(("session", tenant, session)), has_history)
        if not messages:
            return None
        first_turn_key = _digest(
            ("chat", tenant, *(part for message in first_turn for part in message.parts))
        )
        if not has_history:
            return cls(first_turn_key, has_history, first_turn_key)
        reply = "".join(part for part in messages[len(first_turn)].parts if isinstance(part, str))
        return cls(first_turn_key, has_history, first_turn_key).after_reply(reply)

    @property
    def is_first_turn(self) -> bool:
        return self.key == self.first_turn_key

    def after_reply(self, reply: str) -> Self:
        """Return the identity that this chat's later turns will have, given the reply to its first turn.

        Only the last ENDING_LENGTH characters of `reply` count, after whitespace is stripped from its ends.
        """
        return type(self)(
            _digest((self.first_turn_key.hex(), reply.strip()[-ENDING_LENGTH:])), True, self.first_turn_key
        )


@dataclass(frozen=True)
class StickySession:
    """Names the revision that a conversation stays on during a rollout."""

    revision: str
    # The canary's share when the revision was assigned at random, or 0 if it was not assigned at random.
    share: float = 0

    def encode(self) -> bytes:
        return f"{self.revision} {self.share!r}".encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        revision, share = data.decode().split()
        return cls(revision, float(share))


class StickySessions:
    """Stores one rollout's map from conversations to revisions in Redis, for all gateways.

    The gateway also keeps a local copy of the entries that it has used. It relies on that copy while Redis is
    unreachable, and writes the copy back if Redis has lost its data.
    """

    def __init__(self, node: Node, rollout: str) -> None:
        self._node = node
        self._key = f"{node.key_prefix}rollout:{rollout}:sessions"
        self._claim = node.redis.register_script(_CLAIM)
        self._copies: OrderedDict[bytes, StickySession] = OrderedDict()
        self._redis_lacks_copies = False

    async def claim(self, conversation: Conversation, proposal: StickySession) -> tuple[StickySession, bool]:
        """Look up the revision that a conversation is assigned to, and store an assignment if it has none.

        A conversation without one inherits the assignment of its first turn, or else gets `proposal`. Returns
        the assignment, and whether the conversation had none before.

        The first turn of a chat with no session id gets `proposal` even if it has an assignment, which is
        overwritten: unrelated chats may begin alike. While Redis is unreachable, only the local copy is used.
        """
        key, is_first_turn = conversation.key, conversation.is_first_turn
        if (known := self._copies.get(key)) and not is_first_turn:
            self._copies.move_to_end(key)
            return known, False
        fallback = b"" if is_first_turn else conversation.first_turn_key
        session, is_new = self._copies.get(fallback, proposal), known is None
        try:
            arguments = (key, fallback, session.encode(), int(is_first_turn))
            stored, is_new = await self._node.ask_redis(lambda: self._claim([self._key], arguments))
            with contextlib.suppress(ValueError):
                session = StickySession.decode(stored)
        except RedisError:
            self._redis_lacks_copies = True
        self._copies[key] = session
        if len(self._copies) > MAX_LOCAL_SESSIONS:
            self._copies.popitem(last=False)
        return session, bool(is_new)

    async def renew(self) -> None:
        """Extend the lifetime of the assignments in Redis, and write the local ones back if Redis lost them.

        They are also written back if a `claim` could not reach Redis. RedisError is not caught. The gateway
        detects a loss by a marker field, named after its own id, that it keeps in the same hash.
        """
        async with self._node.redis.pipeline() as pipeline:
            pipeline.hsetnx(self._key, self._node.id, "")
            pipeline.expire(self._key, LIFETIME_SECONDS)
            was_lost, _ = await pipeline.execute()
        self._redis_lacks_copies |= bool(was_lost)
        if self._redis_lacks_copies:
            copies = iter(list(self._copies.items()))
            while batch := {key: session.encode() for key, session in islice(copies, RESTORE_BATCH_SIZE)}:
                await cast(Any, self._node.redis).hset(self._key, mapping=batch)
            self._redis_lacks_copies = False


def _digest(parts: Iterable[str | ImagePart]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="replace") if isinstance(part, str) else part.data or part.url.encode()
        digest.update(len(data).to_bytes(8) + data)
    return digest.digest()[:16]
