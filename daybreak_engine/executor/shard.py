"""Loads and runs one rank's shard of the model, inside the rank's process."""

import logging
import socket
from dataclasses import replace

from daybreak_core.architectures.registry import open_model
from daybreak_core.settings import Settings
from daybreak_engine.distributed import rendezvous
from daybreak_engine.distributed.collectives import WaitTimer
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.distributed.size_checks import check_parallel_sizes
from daybreak_engine.executor.rank_socket import Message
from daybreak_engine.kv_cache.pools import slot_bytes, token_bytes
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.runner.model_runner import ModelRunner
from daybreak_engine.scheduler.step import RunnerUsage
from daybreak_engine.weights.loader import load_model

log = logging.getLogger(__name__)


class Shard:
    """Holds one rank's model runner, with its shard of the weights and of the KV cache.

    The constructor sets up the process groups, and blocks until all ranks have loaded their weights.
    """

    def __init__(
        self, settings: Settings, rank: int, host: str, store_port: int, listener: socket.socket | None
    ) -> None:
        config, self._waiting = ParallelConfig.of(settings), WaitTimer()

        def place(whole: WeightScope, depth: int) -> Placement:
            check_parallel_sizes(config, whole.divisions, depth)
            rendezvous.use_interface_of(host)
            if config.nnodes > 1:
                log.info(
                    "Meeting the other ranks at %s:%d, and then on other free ports",
                    settings.master_addr,
                    store_port,
                )
            store = self._store = rendezvous.open_store(
                settings.master_addr, store_port, config.world_size, listener
            )
            new_group = rendezvous.join(config, rank, store, whole.ops.device)
            return rendezvous.place(config, rank, new_group, whole.ops.device, depth, self._waiting)

        rendezvous.claim_device(settings, config.ranks_on(settings.node_rank), rank)
        self._model = open_model(settings)
        self._loaded = load_model(settings, self._model, "text", place)
        rendezvous.await_loading(self._store, config, rank)
        # An expert exchange learns its token counts only as it runs, so its steps cannot be captured.
        eager = settings.enforce_eager or config.exchanges_tokens
        self.runner = ModelRunner(self._loaded, replace(settings, enforce_eager=eager), self._model)
        self.runner.capture_graphs()
        self.reports_outputs = self._loaded.placement.samples

    @property
    def waited(self) -> float:
        """The total seconds that this rank has waited in collectives."""
        return self._waiting.seconds

    def usage(self) -> Message:
        """Return this rank's peak memory and the token count of each MoE expert, as a message.

        The tensor-parallel ranks of a pipeline stage all route tokens to the same experts, so only the first
        of them reports the counts.
        """
        usage = self.runner.usage()
        if self._loaded.placement.tensor.rank_in_group:
            usage = RunnerUsage(usage.memory_bytes, usage.device_bytes)
        return vars(usage)

    def info(self) -> Message:
        """Return this rank's device, model fingerprint and KV cache layout, as a message for the worker."""
        runner, state = self.runner, self._loaded.state
        whole = self._loaded.numerics.stored(self._model.architecture.state)
        names = ("device", "backend", "fallbacks", "page_tokens", "num_pages", "num_slots", "is_asynchronous")
        return {name: getattr(runner, name) for name in names} | {
            "fingerprint": runner.fingerprint.hex(),
            "token_bytes": token_bytes(whole, self._loaded.numerics.kv_dtype),
            "slot_bytes": slot_bytes(whole),
            "block_spans": state.block_spans,
            "slot_spans": state.slot_spans,
        }

    def assist(self) -> None:
        """Run this rank's MoE experts on other data-parallel replicas' tokens, until their steps have ended.

        This does nothing unless expert parallelism spans the replicas.
        """
        if exchange := self._loaded.placement.exchange:
            exchange.assist()
