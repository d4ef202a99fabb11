"""Presents the KV agents of one replica's ranks as a single agent, whose places cover the whole model.

For a `Load`, each rank fetches its own shard from the peer, and no KV passes through this process. Where
several ranks hold the same bytes, such as MLA's latents, one of them fetches from the peer, and the others
then fetch from that one. They take turns, so that all their links are used.

`Read` and `Write` join and split whole frames in this process. They serve the worker's own offload tiers, and
peers that cannot reach the ranks.
"""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from types import NoneType

from msgspec import structs

from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import join_address, split_address
from daybreak_core.settings import Settings
from daybreak_engine.kv_agent.calls import (
    PINNED,
    Cached,
    Count,
    Load,
    Locate,
    Locator,
    Read,
    Serve,
    Serving,
    Settle,
    Write,
    Written,
)
from daybreak_engine.kv_agent.link import AnyCall, Link
from daybreak_engine.scheduler.runner_kv import Place
from kvstore.frame import FrameHeader, FrameKind
from kvstore.keys import KEY_BYTES
from kvstore.shards import Shard, ShardMap, join_shares, selected_header

# Opens the link to the rank at a position in the replica, given the function that answers the rank's calls.
Connect = Callable[[int, Callable[[AnyCall], Awaitable[object]]], Link]


class AgentGroup:
    """Implements `Agent` on the ranks that hold `shards`. A page has `page_blocks` blocks over all of them.

    `locate` answers the ranks' look-ups, and `on_count` is given their byte counts.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        page_blocks: int,
        connect: Connect,
        locate: Locator,
        on_count: Callable[[Count], None],
    ) -> None:
        self.shard_map = ShardMap(shards)
        self._page_blocks, self._own_blocks = page_blocks, page_blocks // (1 + max(s.turn for s in shards))
        self._locate, self._on_count = locate, on_count
        self._links = [connect(rank, partial(self._answer, rank)) for rank in range(len(shards))]
        self._sibling_addresses: list[str] = []
        # For each kind of frame and turn, the sets of ranks that hold the same bytes of it.
        self._teams: defaultdict[tuple[FrameKind, int], list[tuple[int, ...]]] = defaultdict(list)
        alike = defaultdict(list)
        for rank, shard in enumerate(shards):
            for kind, selection in shard.selections.items():
                if selection.size:
                    alike[kind, shard.turn if kind is FrameKind.BLOCK else 0, selection].append(rank)
        for (kind, turn, _), ranks in alike.items():
            self._teams[kind, turn].append(tuple(ranks))
        self._rounds: defaultdict[tuple[int, ...], count[int]] = defaultdict(count)
        # Frames that have reached one rank of a team, under the secret names by which the others fetch them.
        self._lent: dict[bytes, Cached] = {}

    @property
    def copies(self) -> int:
        """How many ranks hold each byte of a block."""
        return max(map(len, self._teams[FrameKind.BLOCK, 0]), default=1)

    async def serve(self, settings: Settings, address: str) -> None:
        """Have each rank open a port like the worker's own at `address`, or raise SetupError."""
        port = split_address(settings.advertise, "--advertise")[1] if settings.advertise else 0
        advertise = join_address(split_address(address, "--advertise")[0], port)
        shared = settings.deployment, settings.kv_transport, settings.insecure, bool(settings.mesh_ca)
        calls = [Serve(secrets.token_bytes(8), settings.listen, advertise, *shared) for _ in self._links]
        answers = await asyncio.gather(*map(partial(Link.call, returns=Serving), self._links, calls))
        if errors := [answer.error for answer in answers if answer.error]:
            raise SetupError(errors[0])
        self._sibling_addresses = [answer.sibling_address for answer in answers]
        each = zip(self.shard_map.shards, answers, calls, strict=True)
        self.shard_map = ShardMap([replace(s, address=a.address, id=call.shard) for s, a, call in each])

    def on_ranks(self, place: Place) -> tuple[int, Place]:
        """Return the turn of the ranks that hold `place`, and the place in their own KV caches.

        Decode context parallelism divides each page's blocks among the ranks. Without it, this changes
        nothing.
        """
        if place.kind is not FrameKind.BLOCK:
            return 0, place
        page, block = divmod(place.number, self._page_blocks)
        turn, block = divmod(block, self._own_blocks)
        return turn, Place(place.kind, page * self._own_blocks + block, place.tokens)

    async def read(self, call: Read) -> list[memoryview]:
        plans, asked = [], defaultdict[Shard, list[Place]](list)
        for turn, place in map(self.on_ranks, call.places):
            plans.append(self.shard_map.plan(place.kind, turn, None))
            for share in plans[-1]:
                asked[share.shard].append(place)
        links = dict(zip(self.shard_map.shards, self._links, strict=True))
        answers = await asyncio.gather(
            *(links[shard].call(Read(own, call.after), list[memoryview]) for shard, own in asked.items())
        )
        if not all(answers):
            return []
        parts = dict(zip(asked, map(iter, answers), strict=True))

        def join() -> list[memoryview]:
            return [
                memoryview(
                    join_shares(plan, [share.in_shard.take(next(parts[share.shard])) for share in plan])
                )
                for plan in plans
            ]

        return await asyncio.to_thread(join)

    async def write(self, call: Write) -> Written:
        async def write_to(team: tuple[int, ...], positions: list[int], places: list[Place]) -> Written:
            selections = self.shard_map.shards[team[0]].selections
            pairs = zip(positions, places, strict=True)
            parts = (memoryview(selections[place.kind].take(call.payloads[n])) for n, place in pairs)
            own = Write(call.id, places, await asyncio.to_thread(list, parts), call.after)
            return _least(await asyncio.gather(*(self._links[rank].call(own, Written) for rank in team)))

        work = self._divide(call.places)
        results = await asyncio.gather(*(write_to(team, *own) for team, own in work.items()))
        return _combine(len(call.places), [positions for positions, _ in work.values()], results)

    async def load(self, call: Load) -> Written:
        work, loads = self._divide(call.places), []
        for team, (positions, places) in work.items():
            headers = [call.headers[position] for position in positions]
            # Only the first team that holds a frame has the peer count a cache hit for it.
            turn, _ = self.on_ranks(call.places[positions[0]])
            is_first = team == self._teams[places[0].kind, turn][0]
            own = structs.replace(call, places=places, headers=headers, is_copy=call.is_copy or not is_first)
            loads.append(self._load_team(team, own))
        results = await asyncio.gather(*loads)
        return _combine(len(call.places), [positions for positions, _ in work.values()], results)

    async def settle(self, call: Settle) -> None:
        await asyncio.gather(*(link.call(call, NoneType) for link in self._links))

    async def _load_team(self, team: tuple[int, ...], call: Load) -> Written:
        """Have one of the ranks `team` fetch from the peer, and the others from that rank."""
        leader = team[next(self._rounds[team]) % len(team)]
        fetched = await self._links[leader].call(call, Written)
        if len(team) == 1 or not fetched.frames:
            return fetched
        shard, places = self.shard_map.shards[leader], call.places[: fetched.frames]
        headers = [
            FrameHeader(h.kind, secrets.token_bytes(KEY_BYTES), selected_header(h, shard.selections).size)
            for h in call.headers[: fetched.frames]
        ]
        address = self._sibling_addresses[leader]
        spread = structs.replace(call, places=places, headers=headers, address=address, sibling=shard.id)
        self._lent |= {h.name: Cached(place, PINNED, 0) for h, place in zip(headers, places, strict=True)}
        try:
            others = [self._links[rank].call(spread, Written) for rank in team if rank != leader]
            return _least([fetched, *await asyncio.gather(*others)])
        finally:
            for header in headers:
                del self._lent[header.name]

    def _divide(self, places: Sequence[Place]) -> dict[tuple[int, ...], tuple[list[int], list[Place]]]:
        """Return, for each team, the positions in `places` of which it holds a part, and its own places."""
        work: defaultdict[tuple[int, ...], tuple[list[int], list[Place]]] = defaultdict(lambda: ([], []))
        for position, (turn, place) in enumerate(map(self.on_ranks, places)):
            for team in self._teams[place.kind, turn]:
                work[team][0].append(position)
                work[team][1].append(place)
        return work

    async def _answer(self, rank: int, call: AnyCall) -> list[Cached] | None:
        if isinstance(call, Count):
            self._on_count(call)
            return None
        assert isinstance(call, Locate)
        if call.names and call.names[0] in self._lent:
            return [self._lent[name] for name in takewhile(self._lent.__contains__, call.names)]
        found = []
        for cached in await self._locate(call.names):
            turn, place = self.on_ranks(cached.place)
            if not self.shard_map.shards[rank].holds(place.kind, turn):
                break
            found.append(cached._replace(place=place))
        return found


def _least(results: Sequence[Written]) -> Written:
    """Merge the results of ranks that were given the same frames."""
    error = next((r.error for r in results if r.error), "")
    return Written(min(r.frames for r in results), error, any(r.was_slowed for r in results))


def _combine(frames: int, positions: Sequence[Sequence[int]], results: Sequence[Written]) -> Written:
    """Merge the results of teams that were each given the frames at some `positions` of `frames`."""
    pairs = zip(positions, results, strict=True)
    return _least([structs.replace(result, frames=[*own, frames][result.frames]) for own, result in pairs])
