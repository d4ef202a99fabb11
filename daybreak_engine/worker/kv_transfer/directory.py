"""Finds where a named KV block or recurrent state is in a worker's KV cache, without the engine's thread."""

from collections.abc import Iterable, Sequence

from daybreak_engine.engine import EngineCore
from daybreak_engine.kv_agent.calls import Cached
from daybreak_engine.scheduler.request import Request, RequestStatus
from daybreak_engine.scheduler.runner_kv import Place
from daybreak_engine.worker.kv_transfer.peers import tail_place
from kvstore.frame import FrameHeader, FrameKind
from kvstore.keys import BLOCK_TOKENS

_BLOCK, _STATE = FrameKind.BLOCK, FrameKind.STATE_CHECKPOINT
# A tail never moves: it is where it was listed for as long as its request is held.
_TAIL_STAMP = 1


class Directory:
    """Looks frames up in the prefix cache, and among the tails of the requests that are held for transfer."""

    def __init__(self, engine: EngineCore) -> None:
        self._cache, self._kv = engine.kv_cache_manager, engine.runner.kv
        self._page_blocks = engine.runner.page_tokens // BLOCK_TOKENS
        self._tails: dict[bytes, tuple[Request, Cached]] = {}

    def add_tail(self, request: Request, headers: Iterable[FrameHeader]) -> None:
        """List the partial block and recurrent state of a request that is held for transfer, as `headers`."""
        pages, slot, length = request.pages, request.slot, request.num_computed_tokens
        # A request's status changes before its pages are freed, so this check shows that they were its own.
        if request.status is RequestStatus.HELD_FOR_TRANSFER:
            for header in headers:
                place = tail_place(header.kind, pages, slot, length, self._page_blocks)
                self._tails[header.name] = request, Cached(place, _TAIL_STAMP, 0)

    def remove_tail(self, headers: Iterable[FrameHeader]) -> None:
        for header in headers:
            self._tails.pop(header.name, None)

    async def locate(self, names: Sequence[bytes]) -> list[Cached]:
        """Return where the named frames are, up to the first that is not in the KV cache."""
        found = []
        for name in names:
            if (cached := self._find(name)) is None:
                break
            found.append(cached)
        return found

    def _find(self, name: bytes) -> Cached | None:
        if name[0] == _BLOCK and (in_page := self._cache.pages.locate(name[1:])):
            page, block, stamp = in_page
            place = Place(_BLOCK, page * self._page_blocks + block)
            return Cached(place, stamp, self._kv.last_copy_into(_BLOCK, page))
        if name[0] == _STATE and (in_slot := self._cache.slots.locate(name[1:])):
            return Cached(
                Place(_STATE, in_slot.slot), in_slot.stamp, self._kv.last_copy_into(_STATE, in_slot.slot)
            )
        if name in self._tails:
            request, cached = self._tails[name]
            return cached if request.status is RequestStatus.HELD_FOR_TRANSFER else None
        return None
