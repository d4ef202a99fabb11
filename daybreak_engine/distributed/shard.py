"""A rank's share of the model and its state."""

import logging
import socket
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from daybreak_core.architectures.registry import open_model
from daybreak_core.settings import Settings
from daybreak_engine.distributed import rendezvous
from daybreak_engine.distributed.collectives import Stopwatch
from daybreak_engine.distributed.parallel_config import Grid
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.distributed.rank_socket import Message
from daybreak_engine.distributed.size_checks import check_widths
from daybreak_engine.distributed.step_messages import read_chunk, write_result
from daybreak_engine.kv_cache.pools import slot_bytes, token_bytes
from daybreak_engine.runner.model_runner import ModelRunner
from daybreak_engine.scheduler.step import Usage
from daybreak_engine.weights.loader import load_model
from daybreak_engine.weights.parameters import Scope

log = logging.getLogger(__name__)


class Shard:
    def __init__(
        self, settings: Settings, rank: int, host: str, store_port: int, listener: socket.socket | None
    ) -> None:
        grid, self._waiting = Grid.of(settings), Stopwatch()

        def place(whole: Scope, depth: int) -> Placement:
            check_widths(grid, whole.divisions, depth)
            rendezvous.use_interface_of(host)
            if grid.nodes > 1:
                log.info(
                    "Meeting the other ranks at %s:%d, and then on other free ports",
                    settings.master_addr,
                    store_port,
                )
            store = self._store = rendezvous.open_store(settings.master_addr, store_port, grid.size, listener)
            new_group = rendezvous.join(grid, rank, store, whole.ops.device)
            return rendezvous.place(grid, rank, new_group, whole.ops.device, depth, self._waiting)

        rendezvous.claim_device(settings, grid.ranks_on(settings.node_rank), rank)
        self._model = open_model(settings)
        self._loaded = load_model(settings, self._model, "text", place)
        rendezvous.await_loading(self._store, grid, rank)
        # How many rows an exchange brings is known only when it runs.
        eager = settings.enforce_eager or grid.exchanges
        self.runner = ModelRunner(self._loaded, replace(settings, enforce_eager=eager), self._model)

    @property
    def waited(self) -> float:
        return self._waiting.seconds

    def usage(self) -> Message:
        """The tensor ranks of a stage route alike, so the first speaks for them."""
        usage = self.runner.usage()
        if self._loaded.placement.tensor.index:
            usage = Usage(usage.memory_bytes, usage.device_bytes)
        return vars(usage)

    def facts(self) -> Message:
        runner, state = self.runner, self._loaded.state
        whole = self._loaded.numerics.stored(self._model.architecture.state)
        names = ("device", "backend", "fallbacks", "page_tokens", "num_pages", "num_slots")
        return {name: getattr(runner, name) for name in names} | {
            "fingerprint": runner.fingerprint.hex(),
            "token_bytes": token_bytes(whole, self._loaded.numerics.kv_dtype),
            "slot_bytes": slot_bytes(whole),
            "block_spans": state.block_spans,
            "slot_spans": state.slot_spans,
        }

    def step(self, messages: list[Message]) -> list[Message]:
        chunks = list(map(read_chunk, messages))
        if self._loaded.placement.samples:
            return list(map(write_result, self.runner.run(chunks)))
        for _ in self.runner.logits(chunks):  # The sampler needs this rank's share of each row.
            pass
        return []

    def assist(self) -> None:
        if exchange := self._loaded.placement.exchange:
            exchange.assist()

    def read(self, method: str, arguments: list[int]) -> NDArray[np.uint8]:
        return np.frombuffer(getattr(self.runner, method)(*arguments), np.uint8)
