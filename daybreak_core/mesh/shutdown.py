"""The link between a process's signals and its service's drain."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from daybreak_core.mesh.node import Node


@dataclass
class Departure:
    """How the command asks its service to drain. One that is still starting cannot, and is cancelled."""

    on_ready: Callable[[], None] = lambda: None
    possible: bool = False
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    # Those that have joined: one, or one for each replica.
    nodes: list["Node"] = field(default_factory=list)
