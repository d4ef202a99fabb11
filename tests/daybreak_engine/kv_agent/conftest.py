"""Builds workers that are only KV caches: real ranks' agents, links and gRPC ports, all in this process."""

import asyncio
import contextlib
from dataclasses import replace
from itertools import count, takewhile

import numpy as np
import pytest
import torch

from daybreak_core.architectures.state import PagedState, SlotState, StateLayout
from daybreak_core.mesh.rpc import internal_server
from daybreak_core.settings import Settings
from daybreak_engine.distributed.kv_shards import HeadShard, shard_state
from daybreak_engine.kv_agent.calls import Cached, Load
from daybreak_engine.kv_agent.endpoint import RankEndpoint
from daybreak_engine.kv_agent.group import AgentGroup
from daybreak_engine.kv_agent.link import Link
from daybreak_engine.kv_agent.servicer import KVCacheServicer
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.kv_cache.pools import StatePools, slot_bytes, state_bytes, token_bytes
from daybreak_engine.scheduler.runner_kv import Place
from kvstore.frame import FrameHeader, FrameKind
from kvstore.shards import Selection, Shard
from kvstore.transport import Transport
from testkit.parallel import parallel_sizes

BLOCK, STATE = FrameKind.BLOCK, FrameKind.STATE_CHECKPOINT
DTYPE, LAYERS, BLOCKS = torch.float32, 2, 16
_STATES = tuple(SlotState(f"{layer}.state", (4, 8, 8)) for layer in range(LAYERS))
MODELS = {
    # With four tensor ranks, each of the two KV heads is on two of them.
    "gqa": StateLayout(
        tuple(
            PagedState(f"{n}.{name}", 2, 8, name == "keys")
            for n in range(LAYERS)
            for name in ("keys", "values")
        ),
        _STATES,
    ),
    "mla": StateLayout(tuple(PagedState(f"{layer}.latent", 1, 24) for layer in range(LAYERS)), _STATES),
}
_call_ids = count()


class CacheWorker:
    """Holds the KV caches of one worker's ranks, such as "tp2 pp2", and a directory that a test fills."""

    def __init__(self, model, kinds, on_device, settings):
        self.layout, self.settings = MODELS[model], replace(settings, **parallel_sizes(kinds))
        self.directory, self.sent, self.received, self.link_bytes = {}, 0, 0, 0
        self.pools, self._states, self.endpoints, shards = [], [], [], []
        tp, pp = self.settings.tensor_parallel_size, self.settings.pipeline_parallel_size
        self._turns, self._own_blocks = self.settings.decode_context_parallel_size, 4 if on_device else 1
        for stage, rank in np.ndindex(pp, tp):
            cuts = {state.name: _heads(state.heads, rank, tp) for state in self.layout.paged}
            cuts |= {state.name: _heads(state.shape[0], rank, tp) for state in self.layout.slots}
            layers = range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp)
            own = shard_state(self.layout, layers, cuts, lambda state: state_bytes(state, DTYPE))
            self._states.append(own)
            self.pools.append(
                DevicePools(own.layout, DTYPE, BLOCKS // 4, 4, 128, torch.device("cpu"), None)
                if on_device
                else StatePools(own.layout, DTYPE, BLOCKS, 4)
            )
            selections = {
                BLOCK: Selection.of(token_bytes(self.layout, DTYPE), own.block_spans),
                STATE: Selection.of(slot_bytes(self.layout), own.slot_spans),
            }
            shards.append(Shard(selections, rank % self._turns))
        self._shards = shards
        self.agents = AgentGroup(
            shards, self._turns * self._own_blocks, self._connect, self.locate, self._count
        )

    async def start(self, stack):
        server, port = internal_server(self.settings, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{port}"
        sizes = {BLOCK: 32 * token_bytes(self.layout, DTYPE), STATE: slot_bytes(self.layout)}
        KVCacheServicer(Transport(), self.agents, self.locate, sizes).add_to(server)
        await server.start()
        stack.push_async_callback(server.stop, None)
        await self.agents.serve(self.settings, self.address)
        for endpoint in self.endpoints:
            stack.push_async_callback(endpoint.close)

    async def locate(self, names):
        return [self.directory[name] for name in takewhile(self.directory.__contains__, names)]

    def hold(self, frames, places):
        """Put each rank's shard of whole `frames` at `places`, without an agent, and list them."""
        for (header, payload), place in zip(frames, places, strict=True):
            self.directory[header.name] = Cached(place, 1, 0)
            for pools, own, part in self._parts(place, payload):
                pools.write([own], [part])

    def has(self, frames, places):
        """Return, for each of `frames`, whether every rank has its shard of it at that place."""
        return [
            all(pools.read([own]) == [part] for pools, own, part in self._parts(place, payload))
            for (_, payload), place in zip(frames, places, strict=True)
        ]

    def load(self, source, frames, places):
        call = Load(next(_call_ids), places, [header for header, _ in frames], 0, source.address, False, 10)
        return call, asyncio.ensure_future(self.agents.load(call))

    def _parts(self, place, payload):
        """Yield each rank's KV cache, place and bytes for a frame, without using `Selection`."""
        for rank, (pools, state) in enumerate(zip(self.pools, self._states, strict=True)):
            spans, scale, own = state.slot_spans, 1, place
            if place.kind is BLOCK:
                run, block = divmod(place.number, self._own_blocks)
                if run % self._turns != rank % self._turns:
                    continue
                spans, scale = state.block_spans, place.tokens
                own = place._replace(number=run // self._turns * self._own_blocks + block)
            yield pools, own, b"".join(payload[start * scale : stop * scale] for start, stop in spans)

    def _connect(self, rank, serve):
        def carry(receiver, data):
            self.link_bytes += len(data)
            receiver.receive(data)

        loop = asyncio.get_running_loop()
        link = Link(loop, lambda data: carry(endpoint.link, data), serve, _fail)
        own = rank, "127.0.0.1", self.pools[rank], self._shards[rank].selections, "cpu"
        endpoint = RankEndpoint(loop, self.settings, *own, lambda data: carry(link, data), _fail)
        self.endpoints.append(endpoint)
        return link

    def _count(self, count):
        self.sent += count.sent
        self.received += sum(count.received.values())


def _heads(heads, rank, ranks):
    first = rank * heads // ranks
    return HeadShard(heads, range(first, first + max(1, heads // ranks)))


def _fail(error):
    raise error


def random_frames(model, blocks=6, seed=0):
    """Return full blocks, a partial block and a recurrent state, as (header, payload)."""
    rng, size = np.random.default_rng(seed), token_bytes(MODELS[model], DTYPE)
    sizes = [(BLOCK, 32 * size)] * blocks + [(BLOCK, 13 * size), (STATE, slot_bytes(MODELS[model]))]
    return [
        (FrameHeader(kind, rng.bytes(32), n), rng.random(n // 4, np.float32).tobytes()) for kind, n in sizes
    ]


def random_places(blocks=6, seed=0):
    """Return places for `random_frames`. Some of the blocks follow each other."""
    rng = np.random.default_rng(seed)
    *full, partial = ((np.r_[0, 1, 2, rng.permutation(np.arange(3, BLOCKS))] + seed) % BLOCKS)[
        : blocks + 1
    ].tolist()
    return [*(Place(BLOCK, n) for n in full), Place(BLOCK, partial, 13), Place(STATE, seed % 4)]


@pytest.fixture
async def start_worker():
    async with contextlib.AsyncExitStack() as stack:

        async def start(model, kinds="", on_device=False, **settings):
            worker = CacheWorker(model, kinds, on_device, Settings(**{"mesh_token": "token"} | settings))
            await worker.start(stack)
            return worker

        yield start
