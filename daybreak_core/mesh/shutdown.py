"""Connects a process's stop signals to the graceful drain of its service."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class DrainSignal:
    """Tells a service to drain, that is, to finish or hand over its work and then exit.

    The process's signal handlers or the Drain RPC set `drain_requested`. A service that is still starting
    cannot drain, so the process cancels the service instead.
    """

    # Called each time that a node of this process has loaded and starts to serve.
    on_ready: Callable[[], None] = lambda: None
    can_drain: bool = False
    drain_requested: asyncio.Event = field(default_factory=asyncio.Event)
    # The `Node` objects that have joined the mesh: one, or one for each data-parallel replica. They are
    # untyped because the `node` module imports this one.
    nodes: list[Any] = field(default_factory=list)
