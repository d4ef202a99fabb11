"""Queries the Redis index for which workers and store nodes have cached how much of a prompt.

Workers use it to fetch prefixes, and gateways to route requests. While Redis is unreachable, every look-up is
a miss, after one wait of about 0.5 s.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from redis.exceptions import RedisError

from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from kvstore.frame import FrameKind
from kvstore.index import set_name
from kvstore.keys import KEY_BYTES

logger = logging.getLogger(__name__)

# Bounds the script's time in Redis. After this many set probes, plus one for each key, a worker is reported
# only if it beats all before it, and its state checkpoints are sought only near the end of its blocks.
EXACT_PROBES = 1000
_BATCH = 4096

# A service evicts a prefix from its end, so bisection finds the length that the service has. A missing block
# in the middle makes the answer too long, which the fetch then discovers. Store nodes divide a prefix among
# them, and so count as one service.
_PREFIXES = f"""
local chain, needs_state_checkpoint, workers = ARGV[1], ARGV[2] == '1', tonumber(ARGV[3])
local size, probes = {KEY_BYTES}, tonumber(ARGV[4])
local count = #chain / size

local function names_of(kind)
    return setmetatable({{}}, {{__index = function(names, n)
        names[n] = string.char(kind) .. chain:sub((n - 1) * size + 1, n * size)
        return names[n]
    end}})
end
local blocks, state_checkpoints = names_of({FrameKind.BLOCK:d}), names_of({FrameKind.STATE_CHECKPOINT:d})

local function has(first, last, n)
    for set = first, last do
        probes = probes - 1
        if redis.call('SISMEMBER', KEYS[set], blocks[n]) == 1 then return true end
    end
    return false
end

local function last_state_checkpoint(first, last, floor, high)
    local span, hurried = 4, probes <= 0
    while high > floor do
        local wanted, found = {{}}, 0
        for i = 1, math.min(span, high - floor) do wanted[i] = state_checkpoints[high + 1 - i] end
        for set = first, last do
            probes = probes - 1 - #wanted / 4
            for i, held in ipairs(redis.call('SMISMEMBER', KEYS[set], unpack(wanted))) do
                if held == 1 then found = math.max(found, high + 1 - i) break end
            end
        end
        if found > 0 or hurried then return found end
        high, span = high - #wanted, math.min(span * 4, 1024)
    end
    return 0
end

-- Many workers hold just the shared start of a prompt, so the last answer is tried first.
local usual = 0
local function prefix(first, last, floor)
    if floor >= count or not has(first, last, floor + 1) then return 0 end
    local low, high = floor + 1, count
    local function probe(n)
        if n <= low or n > high then return end
        if has(first, last, n) then low = n else high = n - 1 end
    end
    probe(usual)
    probe(usual + 1)
    while low < high do probe(math.ceil((low + high) / 2)) end
    usual = low
    return needs_state_checkpoint and last_state_checkpoint(first, last, floor, low) or low
end

local answers, best = {{}}, 0
for set = 1, workers do
    answers[set] = prefix(set, set, probes > 0 and 0 or best)
    best = math.max(best, answers[set])
end
probes = math.huge
answers[workers + 1] = prefix(workers + 1, #KEYS, 0)
return answers
"""


@dataclass(frozen=True)
class PrefixHits:
    """Reports the length, in KV blocks, of a prompt's cached prefix at each place that has one.

    Each worker has its own length. The store nodes have one combined length, since they divide a prefix among
    them. For a recurrent model, a length ends at the last block that has a checkpoint of the recurrent state.
    """

    # By worker id, omitting workers with no hit. Among very many workers, shorter hits may be omitted too.
    workers: dict[str, int] = field(default_factory=dict)
    stored: int = 0  # The length that the store nodes hold together.

    @property
    def longest(self) -> int:
        return max(self.stored, max(self.workers.values(), default=0))


class IndexLookup:
    """Reads the block index in Redis. A look-up takes one round trip, however many keys it has.

    If Redis fails, the look-up reports no hits and raises nothing. The index can be stale, so a hit is only a
    hint.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._script = node.redis.register_script(_PREFIXES)

    async def prefixes(
        self, keys: Sequence[bytes], members: Sequence[Member], *, with_state_checkpoint: bool
    ) -> PrefixHits:
        """Return how many leading KV blocks of a prompt each worker in `members` has cached.

        `keys` are the hashes of the prompt's consecutive blocks. The store nodes in `members` get one
        combined count. With `with_state_checkpoint`, a hit must end at a checkpoint of the recurrent state. A
        count can be too high if a block in the middle of the prefix is missing. Workers with no hit are left
        out, and among very many workers so are some with short hits.
        """
        if not keys or not members:
            return PrefixHits()
        workers = [member.id for member in members if member.role != "kvstore"]
        stores = [member.id for member in members if member.role == "kvstore"]
        sets = [set_name(self._node.key_prefix, member_id) for member_id in workers + stores]
        arguments = (b"".join(keys), int(with_state_checkpoint), len(workers), EXACT_PROBES + len(keys))
        try:
            *held, stored = await self._node.ask_redis(lambda: self._script(sets, arguments))
        except RedisError as error:
            logger.debug("An index look-up failed: %r", error)
            return PrefixHits()
        return PrefixHits({worker: n for worker, n in zip(workers, held, strict=True) if n}, stored)

    async def holders(self, names: Sequence[bytes], members: Sequence[Member]) -> list[list[Member]]:
        """Return, for each KV block in `names`, the services among `members` that the index lists for it.

        Each list keeps the order of `members`. If Redis is unreachable, every list is empty.
        """
        found: list[list[Member]] = [[] for _ in names]
        asked = [(member, start) for member in members for start in range(0, len(names), _BATCH)]

        async def ask() -> list[list[int]]:
            async with self._node.redis.pipeline(transaction=False) as pipeline:
                for member, start in asked:
                    held = set_name(self._node.key_prefix, member.id)
                    pipeline.smismember(held, list(names[start : start + _BATCH]))
                return await pipeline.execute()

        try:
            answers = await self._node.ask_redis(ask, len(names) * len(members) / 1e5) if asked else []
        except RedisError as error:
            logger.debug("An index look-up failed: %r", error)
            return found
        for (member, start), answer in zip(asked, answers, strict=True):
            for position, is_held in enumerate(answer, start):
                if is_held:
                    found[position].append(member)
        return found
