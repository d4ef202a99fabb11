"""Defines the messages between the coordinator and its API servers.

Both ends run the same code on one host, so messages have no version, and monotonic times are comparable.
A message whose docstring names a reply is sent with `Link.call`, and any other with `Link.send`.
"""

from typing import Any

import msgspec

from daybreak_core.chat.messages import Json
from gateway.console.history import Interval


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


# From an API server to the coordinator.


class Hello(_Message):
    """Opens the link. The reply is the API server's index, and the fields of the coordinator's `Member`."""


class Loaded(_Message):
    """Says that the API server could listen now. The empty reply comes once all of them could."""


class Readiness(_Message):
    """Says that the API server is listening, and gives the values of its `Node`'s hooks of these names."""

    can_serve: bool
    waits_for_workers: bool


class WorkerCapacity(_Message):
    """Gives the API server's view of the decode workers behind a queue, which is named "MODEL:REVISION"."""

    queue: str
    num_slots: int
    kv_is_full: bool


class Choice(msgspec.Struct, array_like=True):
    """Describes a `QueueEntry`. Its `ticket` names it in later messages, until it leaves the queue."""

    ticket: int
    tenant: str
    share: float
    priority: int
    arrival: int
    is_aged: bool


class Reserve(_Message):
    """Asks for places for one request's choices. The reply is that of `FairQueue.try_reserve`."""

    queue: str
    choices: list[Choice]


class Join(_Message):
    """Makes a choice wait for a running slot."""

    queue: str
    choice: Choice


class Leave(_Message):
    """Takes choices out of their queue, whether they are reserved, waiting or running."""

    tickets: list[int]


class ChargeOffline(_Message):
    """Charges quotas while Redis is away. The fields and the reply are those of `Quotas.charge_offline`."""

    tenant: str
    amounts: list[tuple[str, float, float]]
    must_fit: bool


class Family(msgspec.Struct, array_like=True):
    """Holds one Prometheus metric. Each sample is a name, the labels and a value."""

    name: str
    documentation: str
    type: str
    samples: list[tuple[str, dict[str, str], float]]


class Activity(msgspec.Struct, array_like=True):
    """Holds what the console shows of one API server's requests."""

    running: int = 0
    waiting: int = 0
    calls: dict[str, int] = {}  # The whole gateway's open calls to each worker that this process has used.
    requests: list[Json] = []  # The timelines.
    history: list[Interval] = []  # Only what has been recorded since the previous report.


class Report(_Message):
    """Gives the API server's metrics and activity. It is sent regularly, and so also shows a sign of life."""

    metrics: list[Family]
    activity: Activity


class Scrape(_Message):
    """Asks for the gateway's `/metrics`. The reply is the text, as bytes."""


class GetActivity(_Message):
    """Asks for all API servers' part of the console. The reply is that of `MergedActivity.describe`."""


# From the coordinator to an API server.


class Start(_Message):
    """Gives a waiting choice a running slot."""

    ticket: int
    is_aged: bool


class Preempt(_Message):
    """Says that a choice's running slot has been given to another choice."""

    ticket: int


class SendReport(_Message):
    """Asks for a `Report` now. The empty reply follows it."""


# In both directions: the coordinator passes these on to the API servers.


class GetCanaryStats(_Message):
    """Asks for a rollout's statistics. The reply is a serialized `GetStatsResponse`."""

    rollout: str


class Record(_Message):
    """Sets a value in a `Records` table until a monotonic time. A time that has passed removes the value."""

    table: str
    key: tuple[str, bytes]
    value: Any
    until: float


class Drain(_Message):
    """Starts the gateway's graceful shutdown."""


Message = (
    Hello | Loaded | Readiness | WorkerCapacity | Reserve | Join | Leave | ChargeOffline | Report | Scrape
    | GetActivity | Start | Preempt | SendReport | GetCanaryStats | Record | Drain
)  # fmt: skip
