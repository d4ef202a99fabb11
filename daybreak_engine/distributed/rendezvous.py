"""Joins a rank to torch.distributed, and builds its process groups and its `Placement`."""

import os
import socket
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import partial
from importlib import import_module

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.distributed.collectives import GroupCoordinator, WaitTimer
from daybreak_engine.distributed.expert_exchange import ExpertExchange
from daybreak_engine.distributed.parallel_config import ParallelConfig, RankCoordinates
from daybreak_engine.distributed.placement import Placement, ShardedDimension

LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# The worker notices a dead or frozen rank much sooner. This timeout is for a network fault that affects only
# the collectives.
COLLECTIVE_TIMEOUT = timedelta(minutes=10)
LOADING_TIMEOUT = timedelta(days=7)

NewGroup = Callable[[list[int]], dist.ProcessGroup | None]


def claim_device(settings: Settings, ranks: range, rank: int) -> None:
    """Make the accelerator that belongs to `rank` the current device of this process.

    `ranks` are the ranks on this host, which take the visible devices in order. Raise SetupError if there are
    too few devices. If there is no accelerator or its package is missing, do nothing, because opening the
    backend reports that later.
    """
    device = {"triton": "cuda", "ascend": "npu"}.get(settings.backend or "", settings.device)
    if device == "npu":
        try:
            import_module("torch_npu")
        except Exception:
            return
    runtime = getattr(torch, device, None) if device in ("cuda", "npu") else None
    if runtime is None or not runtime.is_available():
        return
    if runtime.device_count() < len(ranks):
        raise SetupError(
            f"This host is to hold {len(ranks)} ranks, and --device {device} shows "
            f"{runtime.device_count()} devices. Lower the parallel sizes, add hosts with --nnodes, or "
            "run the ranks on the CPU with --device cpu."
        )
    runtime.set_device(rank - ranks.start)


def use_interface_of(host: str) -> None:
    """Make gloo, NCCL and HCCL use the network interface that has the address `host`.

    By default they go by the host name, which often leads to another network or to none. This sets their
    `*_SOCKET_IFNAME` environment variables, except those that are already set. It does nothing if no
    interface has that address.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address.partition("%")[0] == host for address in addresses):
            for library in LIBRARIES.values():
                os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", name)


def open_store(host: str, port: int, size: int, listener: socket.socket | None) -> TCPStore:
    """Connect to torch.distributed's TCPStore, or host the store on the socket `listener` if one is given.

    `size` is the world size. Rank 0 passes a socket that it has already bound, because a socket that torch
    opened by itself would listen on every address. The store takes over that socket, and `listener` is left
    detached.
    """
    descriptor = listener.detach() if listener else None
    return TCPStore(
        host,
        port,
        size,
        listener is not None,
        COLLECTIVE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )


def join(config: ParallelConfig, rank: int, store: TCPStore, device: torch.device) -> NewGroup:
    """Initialize the default process group, and return a function that creates subgroups."""
    dist.init_process_group(
        LIBRARIES[device.type],
        store=store,
        rank=rank,
        world_size=config.world_size,
        timeout=COLLECTIVE_TIMEOUT,
    )
    return partial(dist.new_group, timeout=COLLECTIVE_TIMEOUT)


def await_loading(store: TCPStore, config: ParallelConfig, rank: int) -> None:
    """Announce through `store` that this rank has loaded its weights, and wait until every rank has.

    A collective cannot serve as this barrier: another host may need hours to quantize and pack its weights,
    and the collective would time out. This wait times out only after `LOADING_TIMEOUT`.
    """
    store.set(f"loaded/{rank}", "")
    store.wait([f"loaded/{other}" for other in range(config.world_size)], LOADING_TIMEOUT)


def place(
    config: ParallelConfig,
    rank: int,
    new_group: NewGroup,
    device: torch.device,
    depth: int,
    waiting: WaitTimer,
) -> Placement:
    """Create the process groups of `rank`, and return them with the range of layers that the rank holds.

    `depth` is the model's number of layers. `new_group` creates a process group from a list of ranks, and
    `waiting` accumulates the time that the groups' collectives spend waiting. Creating a group is a
    collective, so every rank must call this function.
    """

    def group(key: Callable[[RankCoordinates], Hashable]) -> GroupCoordinator:
        """Create a process group for each set of ranks with the same `key`, and return this rank's group.

        Every rank must create every group, in the same order.
        """
        own = GroupCoordinator()
        for ranks in config.groups(key):
            handle = new_group(ranks) if len(ranks) > 1 else None
            if rank in ranks:
                own = GroupCoordinator(len(ranks), ranks.index(rank), handle, waiting)
        return own

    tensor = group(lambda coordinates: (coordinates.replica, coordinates.stage))
    context = group(
        lambda coordinates: (coordinates.replica, coordinates.stage, coordinates.tensor // config.dcp_size)
    )
    stages = group(lambda coordinates: (coordinates.replica, coordinates.tensor))
    replicas = (
        group(lambda coordinates: (coordinates.stage, coordinates.tensor))
        if config.exchanges_tokens
        else GroupCoordinator()
    )
    layers = ShardedDimension(depth, "layers", units=(1,)).shards(config.pp_size)[stages.rank_in_group]
    exchange = ExpertExchange(replicas, device) if config.exchanges_tokens else None
    return Placement(tensor, context, stages, layers, config.expert_parallel, replicas, exchange)
