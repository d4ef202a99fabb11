"""Implements the client of `Fetch`, which reads KV blocks, or one rank's shard of them, from one peer.

A peer answers in one of three ways, and may change between them as the blocks go on:

- It sends the bytes. Store nodes, workers with one rank, and ranks do.
- It redirects the caller to its ranks, whose shards are then fetched at the same time and joined.
- It says where the blocks are in its KV cache, for a caller that can read that memory directly.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak_core.mesh.rpc import Channels
from daybreak_core.tasks import discard
from kvstore import wire
from kvstore.frame import Frame, FrameError, FrameHeader, FrameKind
from kvstore.shards import (
    Selection,
    Selections,
    Shard,
    ShardMap,
    join_shares,
    selected_header,
    write_selections,
)
from kvstore.transport import FALLBACK_SECONDS, Transport
from kvstore.wire import INLINE_BYTES, FrameAssembler

logger = logging.getLogger(__name__)

# A fetch reads only frames that already exist, so after this long a silence, recomputing is the better bet.
# The channel's keepalive notices a frozen or unreachable peer sooner, within 3.5 s.
SILENCE_SECONDS = 10.0
# How many bytes a fetch may read ahead of the frame that is due next.
AHEAD_BYTES = 16 << 20
TRANSFER_ERRORS = (grpc.aio.AioRpcError, FrameError, TimeoutError)
# The payload of a frame that a `DirectReader` has already put in its place.
IN_PLACE = memoryview(b"")
_KNOWN_SHARD_MAPS = 256

Frames = AsyncGenerator[Frame, None]


def describe(fault: Exception) -> str:
    """Return the reason for a failed transfer, for the log."""
    return (fault.details() if isinstance(fault, grpc.aio.AioRpcError) else str(fault)) or "it timed out"


class DirectReader(Protocol):
    """Reads frames from a peer's KV cache straight into the caller's own."""

    unfinished_reads: int  # Those that have begun and not succeeded, and so may still write.

    def formats(self, address: str) -> Sequence[bytes]:
        """Return the memory formats that can be read from the peer at `address`."""

    async def read(self, address: str, headers: Sequence[FrameHeader], locations: pb.Locations) -> bool:
        """Read the frames at `locations`, or raise FrameError.

        Return False, with nothing read, if the peer cannot be reached this way. `formats` is then empty.
        """


@dataclass(frozen=True)
class FetchOptions:
    """Holds the options of one fetch."""

    count: Callable[[int], None]  # Called with the size of each part that arrives.
    # The blocks are wanted for storage and not for a request, so the peer does not count cache hits.
    is_copy: bool = True
    selections: Selections = field(default_factory=dict)  # The part of each frame that is wanted.
    direct: DirectReader | None = None
    silence_seconds: float = SILENCE_SECONDS
    shard: bytes = b""  # The peer's `Shard.id`, if the peer is a rank.
    is_internal: bool = False  # The peer is a rank of the caller's own worker.


class FetchClient:
    """Fetches frames from other services and their ranks.

    Where several of a peer's ranks hold the same bytes, `rotation` chooses among them.
    """

    def __init__(self, channels: Channels, transport: Transport, rotation: int | None = None) -> None:
        self._channels, self._transport = channels, transport
        self._rotation = random.randrange(1 << 16) if rotation is None else rotation
        self._shard_maps: dict[str, ShardMap] = {}
        self._relay_until: dict[str, float] = {}

    async def read(self, address: str, headers: Sequence[FrameHeader], options: FetchOptions) -> Frames:
        """Fetch the frames that `headers` name from the peer at `address`, and yield them in order.

        Each is yielded with its header from `headers`, and the selected part of its payload. The iteration
        stops at the first frame that the peer lacks. A failed call, a damaged frame or a long silence raises
        one of `TRANSFER_ERRORS`.
        """
        done = 0
        while done < len(headers):
            known, referral = self._shard_maps.get(address), None
            async with contextlib.aclosing(self._call(address, headers[done:], options, known)) as answers:
                async for answer in answers:
                    if isinstance(answer, pb.FetchResponse):
                        referral = answer
                    else:
                        yield headers[done], answer[1]
                        done += 1
            if referral is None:
                return
            if referral.HasField("locations"):
                located = headers[done : done + len(referral.locations.numbers)]
                intact = await self._read_directly(address, located, referral.locations, options)
                for header in located[: intact or 0]:
                    yield header, IN_PLACE
                    done += 1
                if intact == 0:
                    return
                continue
            turns = referral.redirect.turns
            end, shard_map = done + len(turns), self._learn(address, referral.redirect, known)
            try:
                reading = self._read_shards(shard_map, headers[done:end], turns, options)
                async with contextlib.aclosing(reading) as frames:
                    async for frame in frames:
                        yield frame
                        done += 1
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise
                logger.warning(
                    "A rank of %s does not answer (%s), so KV goes through that worker's own port for now, "
                    "which is slower. Open its ranks' ports, which follow --listen's.",
                    *(address, describe(error)),
                )
                self._relay_until[address] = time.monotonic() + FALLBACK_SECONDS
                # An abandoned read from another rank could overwrite the frames that would be relayed.
                if options.direct and options.direct.unfinished_reads:
                    raise
                continue
            if done < end or not turns:
                return

    async def _call(
        self,
        address: str,
        headers: Sequence[FrameHeader],
        options: FetchOptions,
        known: ShardMap | None = None,
        bytes_read: int = 0,
    ) -> AsyncGenerator[Frame | pb.FetchResponse, None]:
        """Make one `Fetch` call, and yield the frames that it sends, and last its referral if it has one."""
        request = pb.FetchRequest(
            names=[header.name for header in headers],
            transport=self._transport.preferred_for(address),
            is_copy=options.is_copy,
            selections=write_selections({k: s for k, s in options.selections.items() if s.size < s.whole}),
            shard=options.shard,
            known_shard_map=known.id if known else b"",
            relay=self._is_relayed(address),
            memory_formats=options.direct.formats(address) if options.direct else (),
            bytes_read=bytes_read,
            is_internal=options.is_internal,
        )
        assembler = FrameAssembler(selected_header(header, options.selections) for header in headers)
        call = wire.call(self._channels.get(address), request)
        try:
            while True:
                async with asyncio.timeout(options.silence_seconds):
                    if not isinstance(encoded := await call.read(), bytes):
                        return
                    message, data = wire.decode(encoded)
                    chunk = await self._transport.receive(address, message, data)
                for frame in assembler.feed(chunk):
                    options.count(len(frame[1]))
                    yield frame
                if message.WhichOneof("referral"):
                    yield message
        finally:
            call.cancel()

    async def _read_directly(
        self, address: str, headers: Sequence[FrameHeader], locations: pb.Locations, options: FetchOptions
    ) -> int | None:
        """Read frames from the peer's KV cache, and return how many of the first ones are intact.

        The peer does not pin them, so it is asked afterwards whether each is still in its place. Return None
        if nothing was read because the frames must be asked for as bytes.
        """
        if options.direct is None:
            raise FrameError("the peer sent locations, which were not asked for")
        if not await options.direct.read(address, headers, locations):
            return None
        size = sum(selected_header(header, options.selections).size or 0 for header in headers)
        options.count(size)
        before, intact = list(zip(locations.numbers, locations.stamps, strict=True)), 0
        async with contextlib.aclosing(self._call(address, headers, options, bytes_read=size)) as answers:
            answer = await anext(answers, None)
        if isinstance(answer, pb.FetchResponse) and answer.locations.segment == locations.segment:
            for now in zip(answer.locations.numbers, answer.locations.stamps, strict=True):
                if intact == len(before) or now != before[intact]:
                    break
                intact += 1
        return intact

    async def _read_shards(
        self, shard_map: ShardMap, headers: Sequence[FrameHeader], turns: Sequence[int], options: FetchOptions
    ) -> Frames:
        """Fetch frames from a worker's ranks, with one call to each rank that is needed, and join them."""
        kinds = [(header.kind, turn) for header, turn in zip(headers, turns, strict=False)]
        plans = {
            (kind, turn): shard_map.plan(kind, turn, options.selections.get(kind), self._rotation)
            for kind, turn in set(kinds)
        }
        asked: dict[Shard, list[FrameHeader]] = defaultdict(list)
        selections: dict[Shard, dict[FrameKind, Selection]] = defaultdict(dict)
        for header, kind in zip(headers, kinds, strict=True):
            for share in plans[kind]:
                asked[share.shard].append(selected_header(header, share.shard.selections))
                selections[share.shard][header.kind] = share.in_shard
        readers = {}
        for shard, own in asked.items():
            frames = self.read(
                shard.address, own, replace(options, selections=selections[shard], shard=shard.id)
            )
            readers[shard] = ReadAhead(frames, own[0].size, AHEAD_BYTES // len(asked))
        try:
            for header, kind in zip(headers, kinds, strict=True):
                parts, shares = [], plans[kind]
                for share in shares:
                    if (frame := await readers[share.shard].next()) is None:
                        return
                    parts.append(frame[1])
                if len(parts) > 1 and sum(map(len, parts)) > INLINE_BYTES:
                    yield header, await asyncio.to_thread(join_shares, shares, parts)
                else:
                    yield header, join_shares(shares, parts)
        finally:
            for reader in readers.values():
                reader.close()

    def _learn(self, address: str, redirect: pb.Redirect, known: ShardMap | None) -> ShardMap:
        """Return the shards to which `redirect` refers. It lists them only if they differ from `known`."""
        if known and known.id == redirect.shard_map:
            return known
        if len(self._shard_maps) >= _KNOWN_SHARD_MAPS:
            del self._shard_maps[next(iter(self._shard_maps))]
        self._shard_maps[address] = ShardMap.from_message(redirect)
        return self._shard_maps[address]

    def _is_relayed(self, address: str) -> bool:
        if self._relay_until:
            now = time.monotonic()
            self._relay_until = {peer: until for peer, until in self._relay_until.items() if until > now}
        return address in self._relay_until


class ReadAhead:
    """Reads frames of about `frame_bytes` each in the background, up to `ahead_bytes` ahead of its caller."""

    def __init__(self, frames: Frames, frame_bytes: int | None, ahead_bytes: int = AHEAD_BYTES) -> None:
        self._queue: asyncio.Queue[Frame | Exception | None] = asyncio.Queue(
            ahead_bytes // (frame_bytes or ahead_bytes) + 1
        )
        self._task = asyncio.create_task(self._run(frames))

    async def next(self) -> Frame | None:
        """Return the next frame, or None after the last. Raise the exception that ended the reading."""
        if isinstance(arrival := await self._queue.get(), Exception):
            raise arrival
        return arrival

    def close(self) -> None:
        discard(self._task)

    async def _run(self, frames: Frames) -> None:
        end = None
        try:
            async with contextlib.aclosing(frames):
                async for frame in frames:
                    await self._queue.put(frame)
        except Exception as error:
            end = error
        await self._queue.put(end)
