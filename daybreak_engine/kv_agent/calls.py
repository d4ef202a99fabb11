"""Defines the calls between a worker and its KV agents. Between processes they are encoded by msgspec."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from daybreak_engine.scheduler.runner_kv import Place
from kvstore.frame import FrameHeader

# About this many bytes go to or from the device in one copy. A transfer holds two such batches in memory.
BATCH_BYTES = 8 << 20
# The stamp of an entry that cannot be evicted while it is being read.
PINNED = 0


class Cached(NamedTuple):
    """Says where a block or a recurrent state is in the KV cache at this moment.

    Nothing keeps it there. A reader looks it up again after copying, and discards the copy if that differs.
    """

    place: Place
    stamp: int  # Changes when the place is reused.
    after: int  # The ticket to wait for before reading (see `scheduler.runner_kv`).


# Given the names of frames, returns where they are, up to the first that is not in the KV cache.
Locator = Callable[[Sequence[bytes]], Awaitable[list[Cached]]]


class Call(Struct, tag=True, array_like=True):
    """Serves as the base of all calls."""


class Read(Call):
    """Asks for copies of what is at `places`, once the work of the ticket `after` has ended."""

    places: Sequence[Place]
    after: int


class Write(Call):
    """Asks to write `payloads` to `places`, once the work of the ticket `after` has ended."""

    id: int  # For `Settle`.
    places: Sequence[Place]
    payloads: Sequence[memoryview]
    after: int


class Load(Call):
    """Asks to fetch the frames `headers` from the peer at `address`, and to write them as `Write` does."""

    id: int
    places: Sequence[Place]
    headers: Sequence[FrameHeader]
    after: int
    address: str
    is_copy: bool  # This and the next are `kvstore.client.FetchOptions`.
    silence_seconds: float
    backs_off: bool = False  # Whether to slow down while the host is short of cores (see `backoff`).
    sibling: bytes = b""  # The peer's `Shard.id`, if it is another rank of the same worker.


class Settle(Call):
    """Asks for an answer once nothing can write any more for the calls with this id.

    A `Write` or a `Load` that fails or is cancelled may leave a copy running. Its places must not be reused
    until then.
    """

    id: int


class Written(Struct, array_like=True):
    """Reports how many of a call's first frames are intact and in place, and any error that ended it."""

    frames: int
    error: str = ""
    was_slowed: bool = False  # Whether a load found the host short of cores (see `backoff`).


class Serve(Call):
    """Asks a rank to open its port. The fields after `shard` are the worker's settings."""

    shard: bytes  # The rank's `Shard.id`.
    listen: str
    advertise: str  # The host at which peers call the worker, and --advertise's port or else 0.
    deployment: str
    kv_transport: str
    insecure: bool
    has_tls: bool


class Serving(Struct, array_like=True):
    """Reports where peers and the worker's other ranks call a rank, or why it cannot serve."""

    address: str = ""
    sibling_address: str = ""
    error: str = ""


class Locate(Call):
    """Asks the worker where frames are in the calling rank's KV cache, as a `Locator` does."""

    names: Sequence[bytes]


class Count(Call):
    """Tells the worker how many more bytes a rank has sent, and has received from each address."""

    sent: int
    received: dict[str, int]


class Agent(Protocol):
    """Reads, writes and fills one KV cache. A failure is reported as fewer frames, and never raised."""

    async def read(self, call: Read) -> list[memoryview]: ...
    async def write(self, call: Write) -> Written: ...
    async def load(self, call: Load) -> Written: ...
    async def settle(self, call: Settle) -> None: ...
