"""A rank's share of the model and its state."""

import logging
import socket
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from engine.loading import load_model
from engine.parallel import rendezvous
from engine.parallel.grid import Grid
from engine.parallel.group import Stopwatch
from engine.parallel.link import Message
from engine.parallel.placement import Placement
from engine.parallel.steps import read_chunk, write_result
from engine.parallel.widths import check_widths
from engine.parameters import Scope
from engine.pools import slot_bytes, token_bytes
from engine.runner import ModelRunner
from engine.step import Usage
from families.registry import open_model
from mesh.settings import Settings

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
