"""Describes the shards into which a worker's ranks divide KV, and plans how to fetch one shard from others.

Every shard is a set of byte ranges of the stored format, which covers the whole model. So any shard can be
put together from those of a worker with other parallel sizes, or cut out of a store node's whole block.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from daybreak.v1 import kvstore_pb2 as pb
from kvstore.frame import FrameError, FrameHeader, FrameKind, Payload

Span = tuple[int, int]


@dataclass(frozen=True)
class Selection:
    """Selects ascending byte ranges (start, stop) out of `whole` bytes.

    For KV blocks the numbers are for one token, and are scaled by the block's length.
    """

    whole: int
    spans: tuple[Span, ...]

    @classmethod
    def of(cls, whole: int, spans: Iterable[Sequence[int]]) -> "Selection":
        """Build a selection from ascending ranges, joining those that touch and dropping empty ones."""
        merged: list[Span] = []
        for start, stop in spans:
            if merged and merged[-1][1] == start:
                merged[-1] = merged[-1][0], stop
            elif start < stop:
                merged.append((start, stop))
        return cls(whole, tuple(merged))

    @classmethod
    def everything(cls, whole: int) -> "Selection":
        return cls.of(whole, [(0, whole)])

    @cached_property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    def size_in(self, payload_bytes: int) -> int:
        """Return how many bytes are selected from a payload of this size."""
        return payload_bytes // self.whole * self.size

    def take(self, payload: Payload) -> Payload:
        """Return the selected bytes of `payload`, concatenated. A single range is not copied."""
        scale, data = len(payload) // self.whole, memoryview(payload)
        parts = [data[start * scale : stop * scale] for start, stop in self.spans]
        return parts[0] if len(parts) == 1 else np.concatenate([memoryview(b""), *parts]).data

    def put(self, part: Payload, target: memoryview) -> None:
        """Copy `part`, which `take` returned, to the selected ranges of `target`."""
        scale, offset = len(target) // self.whole, 0
        source, into = np.frombuffer(part, np.uint8), np.frombuffer(target, np.uint8)
        for start, stop in self.spans:
            into[start * scale : stop * scale] = source[offset : (offset := offset + (stop - start) * scale)]

    def __and__(self, other: "Selection") -> "Selection":
        return Selection.of(self.whole, ((start, stop) for start, stop, _ in self._overlaps(other)))

    def __invert__(self) -> "Selection":
        bounds = [0, *chain.from_iterable(self.spans), self.whole]
        return Selection.of(self.whole, zip(bounds[::2], bounds[1::2], strict=True))

    def within(self, outer: "Selection") -> "Selection":
        """Return where this selection's bytes lie in what `outer.take` returns."""
        spans = ((offset, offset + stop - start) for start, stop, offset in self._overlaps(outer))
        return Selection.of(outer.size, spans)

    def _overlaps(self, other: "Selection") -> Iterable[tuple[int, int, int]]:
        """Yield each range that both select, and the number of `other`'s selected bytes before it."""
        first = before = 0
        for start, stop in other.spans:
            while first < len(self.spans) and self.spans[first][1] <= start:
                first += 1
            for number in range(first, len(self.spans)):
                low, high = self.spans[number]
                if low >= stop:
                    break
                yield max(low, start), min(high, stop), before + max(low - start, 0)
            before += stop - start


# A selection for each kind of frame. A kind that is left out is taken whole.
Selections = Mapping[FrameKind, Selection]


def selected_header(header: FrameHeader, selections: Selections) -> FrameHeader:
    """Return the header with which the selected bytes of the frame `header` are sent."""
    selection = selections.get(header.kind)
    if selection is None or header.size is None or selection.size == selection.whole:
        return header
    return FrameHeader(header.kind, header.key, selection.size_in(header.size))


def write_selections(selections: Selections) -> list[pb.Selection]:
    return [
        pb.Selection(kind=kind, whole=each.whole, bounds=chain.from_iterable(each.spans))
        for kind, each in selections.items()
    ]


def read_selections(messages: Iterable[pb.Selection]) -> Selections:
    """Parse what `write_selections` made. Raise ValueError if ranges overlap or leave their frame."""
    selections = {}
    for message in messages:
        bounds = list(message.bounds)
        if not message.whole or any(a > b for a, b in pairwise([*bounds, message.whole])):
            raise ValueError("a selection's ranges must ascend, and lie within the frame")
        spans = zip(bounds[::2], bounds[1::2], strict=True)
        selections[FrameKind(message.kind)] = Selection.of(message.whole, spans)
    return selections


@dataclass(frozen=True, eq=False)
class Shard:
    """Describes the part of a worker's KV that one rank holds, and where peers fetch it."""

    selections: Selections
    # With decode context parallelism, the ranks of a group hold blocks in turn. This is the rank's turn.
    turn: int = 0
    address: str = ""
    # A fetch names this id, so that another rank which has taken over the address cannot answer it.
    id: bytes = b""

    def holds(self, kind: FrameKind, turn: int) -> bool:
        """Return whether the rank has a part of a frame of this kind. `turn` matters only for a block."""
        has_turn = kind is not FrameKind.BLOCK or turn == self.turn
        return has_turn and kind in self.selections and self.selections[kind].size > 0


@dataclass(frozen=True)
class Share:
    """Says which bytes of a wanted selection come from one shard."""

    shard: Shard
    in_shard: Selection  # Where they lie in the shard's part of a frame.
    in_wanted: Selection  # Where they lie in the wanted part.


@dataclass(eq=False)
class ShardMap:
    """Lists the shards of one worker's KV cache, and chooses among them."""

    shards: Sequence[Shard]
    id: bytes = field(default_factory=lambda: secrets.token_bytes(8))
    _plans: dict[tuple[FrameKind, int, Selection | None], list[Share]] = field(default_factory=dict)

    def plan(self, kind: FrameKind, turn: int, wanted: Selection | None, rotation: int = 0) -> list[Share]:
        """Return the shares from which to put together the `wanted` part of a frame, or all of it for None.

        Bytes that several ranks hold come from only one of them. Callers with different `rotation`s choose
        different ones. Raise FrameError if the shards do not cover the part.
        """
        if (key := (kind, turn, wanted)) in self._plans:
            return self._plans[key]
        holders = [shard for shard in self.shards if shard.holds(kind, turn)]
        if not holders:
            raise FrameError("none of the worker's ranks holds a frame")
        missing = wanted = wanted or Selection.everything(holders[0].selections[kind].whole)
        first, shares = rotation % len(holders), []
        for shard in sorted(holders[first:] + holders[:first], key=lambda s: s.selections[kind] != wanted):
            held = shard.selections[kind]
            if held.whole == wanted.whole and (taken := missing & held).size:
                shares.append(Share(shard, taken.within(held), taken.within(wanted)))
                missing &= ~taken
        if missing.size:
            raise FrameError("the worker's ranks do not hold all of a frame")
        self._plans[key] = shares
        return shares

    def to_message(self) -> list[pb.Shard]:
        return [
            pb.Shard(selections=write_selections(s.selections), turn=s.turn, address=s.address, id=s.id)
            for s in self.shards
        ]

    @classmethod
    def from_message(cls, message: pb.Redirect) -> "ShardMap":
        try:
            shards = [Shard(read_selections(s.selections), s.turn, s.address, s.id) for s in message.shards]
        except ValueError as error:
            raise FrameError(str(error)) from None
        return cls(shards, message.shard_map)


def join_shares(shares: Sequence[Share], parts: Sequence[Payload]) -> Payload:
    """Put together the wanted part of a frame from the bytes that each of `shares` has delivered."""
    if len(parts) == 1:
        return parts[0]
    joined = np.empty(sum(map(len, parts)), np.uint8).data
    for share, part in zip(shares, parts, strict=True):
        share.in_wanted.put(part, joined)
    return joined
