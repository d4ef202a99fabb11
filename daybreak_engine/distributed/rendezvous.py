"""From a rank's number to its torch.distributed groups and its place in the model."""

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
from daybreak_engine.distributed.collectives import Group, Stopwatch
from daybreak_engine.distributed.expert_exchange import ExpertExchange
from daybreak_engine.distributed.parallel_config import Grid, Seat
from daybreak_engine.distributed.placement import Division, Placement

LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# The worker notices a dead or frozen rank. This is for a network that fails only the collectives.
PATIENCE = timedelta(minutes=10)
LOADING_PATIENCE = timedelta(days=7)

NewGroup = Callable[[list[int]], dist.ProcessGroup | None]


def claim_device(settings: Settings, ranks: range, rank: int) -> None:
    """A host's ranks take its visible devices in order. A back end explains a missing package or device."""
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
    """Left alone, the libraries go by the host's name, which often leads to another network or to none."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address.partition("%")[0] == host for address in addresses):
            for library in LIBRARIES.values():
                os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", name)


def open_store(host: str, port: int, size: int, listener: socket.socket | None) -> TCPStore:
    """Rank 0 serves it on its `listener`. Torch's own would be open on every address."""
    descriptor = listener.detach() if listener else None
    return TCPStore(
        host, port, size, listener is not None, PATIENCE, wait_for_workers=False, master_listen_fd=descriptor
    )


def join(grid: Grid, rank: int, store: TCPStore, device: torch.device) -> NewGroup:
    dist.init_process_group(
        LIBRARIES[device.type], store=store, rank=rank, world_size=grid.size, timeout=PATIENCE
    )
    return partial(dist.new_group, timeout=PATIENCE)


def await_loading(store: TCPStore, grid: Grid, rank: int) -> None:
    """Another host may pack its weights for hours, which no collective would wait for."""
    store.set(f"loaded/{rank}", "")
    store.wait([f"loaded/{other}" for other in range(grid.size)], LOADING_PATIENCE)


def place(
    grid: Grid, rank: int, new_group: NewGroup, device: torch.device, depth: int, waiting: Stopwatch
) -> Placement:
    def group(alike: Callable[[Seat], Hashable]) -> Group:
        """Every rank must make every group, in the same order."""
        own = Group()
        for ranks in grid.groups(alike):
            handle = new_group(ranks) if len(ranks) > 1 else None
            if rank in ranks:
                own = Group(len(ranks), ranks.index(rank), handle, waiting)
        return own

    tensor = group(lambda seat: (seat.replica, seat.stage))
    context = group(lambda seat: (seat.replica, seat.stage, seat.tensor // grid.context))
    stages = group(lambda seat: (seat.replica, seat.tensor))
    replicas = group(lambda seat: (seat.stage, seat.tensor)) if grid.exchanges else Group()
    layers = Division(depth, "layers", units=(1,)).shares(grid.stages)[stages.index]
    exchange = ExpertExchange(replicas, device) if grid.exchanges else None
    return Placement(tensor, context, stages, layers, grid.spreads_experts, replicas, exchange)
