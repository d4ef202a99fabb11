"""Runs a prefill or decode process from start to end: load the model, register in Redis, serve, and drain.

Each data-parallel replica has its own engine thread, `Worker` and port, and gateways see it as a separate
worker.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import grpc

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import open_model
from daybreak_core.hub.bundle import read_bundle
from daybreak_core.mesh.addresses import join_address, split_address
from daybreak_core.mesh.node import Node, join
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.settings import Role, Settings
from daybreak_core.tasks import first_of
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.executor.replica import start_replicas
from daybreak_engine.scheduler.step import Runner
from daybreak_engine.worker.bundles import serve_bundle
from daybreak_engine.worker.drain import Drainer
from daybreak_engine.worker.model_thread import ModelThread
from daybreak_engine.worker.worker import Worker
from kvstore.tiers import Tiers

logger = logging.getLogger(__name__)

ModelLoader = Callable[[Settings], tuple[Model, Runner]]
AddServicer = Callable[[Worker, grpc.aio.Server], None]


def load_model(settings: Settings) -> tuple[Model, Runner]:
    """Open the model, and load it into a runner on one device."""
    model = open_model(settings)
    from daybreak_engine.runner.model_runner import load_runner  # Imports torch, which takes seconds.

    return model, load_runner(settings, model)


async def serve_worker(
    settings: Settings,
    role: Role,
    load: ModelLoader,
    add_servicer: AddServicer,
    drain_signal: DrainSignal | None,
) -> None:
    """Run a prefill or decode worker until it has shut down gracefully (drained) or is cancelled.

    `load` builds the model runner if the worker has only one rank. `add_servicer` adds the prefill or decode
    gRPC service to each data-parallel replica's server. `drain_signal` starts the graceful shutdown, and None
    means a new `DrainSignal`. A fatal error of the engine is raised, so that the process exits and is
    replaced.
    """
    config, drain_signal = ParallelConfig.of(settings), drain_signal or DrainSignal()
    async with contextlib.AsyncExitStack() as stack:
        threads = [await stack.enter_async_context(ModelThread("engine")) for _ in range(config.dp_size)]
        nodes = [
            await stack.enter_async_context(join(_with_own_ports(settings, replica), role, drain_signal))
            for replica in range(config.dp_size)
        ]
        tiers = [
            await stack.enter_async_context(_open_tiers(settings, replica))
            for replica in range(config.dp_size)
        ]
        runners: Sequence[Runner]
        if config.world_size == 1:
            model, runner = await threads[0].call(partial(load, settings))
            runners = [runner]
            threads[0].start_watchdog(settings, runner.device)
        else:
            model = open_model(settings)
            runners = replicas = await threads[0].call(partial(start_replicas, settings, threads[0].fail))
            stack.callback(replicas[0].world.close)
            for thread, replica_runner in zip(threads, replicas, strict=True):
                thread.start_watchdog(settings, replica_runner.device, replica_runner.progress)
        workers = [
            Worker(settings, node, thread, model, runner, own_tiers)
            for node, thread, runner, own_tiers in zip(nodes, threads, runners, tiers, strict=True)
        ]
        for node, worker in zip(nodes, workers, strict=True):
            await _start(settings, node, model, worker, add_servicer)
        await first_of(
            _until_drained(nodes, workers),
            *(thread.watch() for thread in threads),
            *(worker.index.run() for worker in workers),
            *(worker.kv.run() for worker in workers),
        )


async def _until_drained(nodes: Sequence[Node], workers: Sequence[Worker]) -> None:
    async def run(node: Node, worker: Worker) -> None:
        drainer = Drainer(node, worker.engine_loop)

        def drain_step() -> bool:
            is_empty = drainer.migrate_requests()
            return is_empty and not worker.kv.offloader.unfinished and not worker.streams.has_unsent_output

        await node.run(drain_step)
        worker.streams.close_when_idle()
        worker.kv.sender.close_watches()

    await asyncio.gather(*map(run, nodes, workers))


def _open_tiers(settings: Settings, replica: int) -> contextlib.AbstractAsyncContextManager[Tiers]:
    """Open the host-memory and disk caches to which one data-parallel replica offloads KV blocks.

    The worker has a disk cache only with both --kv-dir and --role. Without --role, --kv-dir is for the KV
    store service that the same command starts.
    """
    folder = settings.kv_dir if settings.role else None
    if folder and settings.data_parallel_size > 1:
        folder /= f"replica-{replica}"
    return Tiers.open(int((settings.kv_offloading_size or 0) * 2**30), folder, settings.kv_disk_bytes)


def _with_own_ports(settings: Settings, replica: int) -> Settings:
    """Return the settings for one data-parallel replica, with its index added to the port numbers.

    This applies to --listen and --advertise. Port 0, which means any free port, stays 0.
    """

    def shifted(address: str, flag: str) -> str:
        host, port = split_address(address, flag)
        return join_address(host, port and port + replica)

    advertise = settings.advertise and shifted(settings.advertise, "--advertise")
    return replace(settings, listen=shifted(settings.listen, "--listen"), advertise=advertise)


async def _start(
    settings: Settings, node: Node, model: Model, worker: Worker, add_servicer: AddServicer
) -> None:
    """Add a worker's gRPC services to its server, and register the worker in Redis as ready for requests."""
    runner = worker.engine_loop.engine.runner
    capacity = worker.engine_loop.engine.kv_cache_manager.capacity
    if capacity < model.max_model_len:
        message = "The KV pool limits the context to %d of %d tokens. See --kv-cache-memory-bytes."
        logger.warning(message, capacity, model.max_model_len)
    await worker.kv.start()
    worker.reader.add_to(node.server)
    add_servicer(worker, node.server)
    if node.members.me.role == "decode":
        serve_bundle(node, read_bundle(settings, model))
    await node.start(
        model=model.name,
        fingerprint=runner.fingerprint,
        max_model_len=min(model.max_model_len, capacity),
        max_num_seqs=min(
            settings.batch_limits.max_num_seqs, runner.num_slots or settings.batch_limits.max_num_seqs
        ),
        device=runner.device,
        backend=runner.backend,
        block_bytes=runner.block_bytes,
        state_checkpoint_bytes=runner.state_checkpoint_bytes,
        counters=worker.counters,
    )
