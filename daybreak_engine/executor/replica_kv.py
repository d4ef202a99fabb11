"""Presents the KV cache shards of one data-parallel replica's ranks as a single `RunnerKV`."""

import asyncio
from collections.abc import Awaitable, Callable

from daybreak_engine.executor.rank_socket import Message, encode
from daybreak_engine.executor.world import World
from daybreak_engine.kv_agent.calls import Count, Locator
from daybreak_engine.kv_agent.group import AgentGroup
from daybreak_engine.kv_agent.link import AnyCall, Link
from daybreak_engine.scheduler.runner_kv import Operation, RunnerKV
from kvstore.frame import FrameKind
from kvstore.keys import BLOCK_TOKENS
from kvstore.shards import Selection, Selections, Shard


def selections_of(info: Message) -> Selections:
    """Return the part of each block and recurrent state that a rank holds, given its `Shard.info`."""
    sizes = {
        FrameKind.BLOCK: ("token_bytes", "block_spans"),
        FrameKind.STATE_CHECKPOINT: ("slot_bytes", "slot_spans"),
    }
    return {
        kind: Selection.of(info[whole], info[spans]) for kind, (whole, spans) in sizes.items() if info[whole]
    }


class ReplicaKV(RunnerKV):
    """Implements `RunnerKV` in the worker process, by sending each copy to all the ranks of one replica.

    A rank's main thread executes copies and steps in the order of their arrival, so a copy needs no answer.
    """

    def __init__(self, world: World, ranks: list[int]) -> None:
        super().__init__()
        self._world, self._ranks = world, ranks

    def enqueue(self, operation: Operation, *arguments: int) -> None:
        message = encode({"do": "kv_copy", "arguments": [operation, *arguments]})
        for rank in self._ranks:
            self._world.tell(rank, message)

    def agents(
        self, locate: Locator, on_count: Callable[[Count], None], fail: Callable[[BaseException], object]
    ) -> AgentGroup:
        """Connect the running event loop to the ranks' KV agents. `fail` gets unexpected exceptions."""
        world, loop = self._world, asyncio.get_running_loop()

        def connect(position: int, serve: Callable[[AnyCall], Awaitable[object]]) -> Link:
            rank = self._ranks[position]
            link = Link(loop, lambda data: world.tell(rank, {"do": "kv", "data": data}), serve, fail)
            world.on_kv_message[rank] = link.receive
            return link

        info = [world.info[rank] for rank in self._ranks]
        shards = [Shard(selections_of(each), n % world.config.dcp_size) for n, each in enumerate(info)]
        return AgentGroup(shards, info[0]["page_tokens"] // BLOCK_TOKENS, connect, locate, on_count)
