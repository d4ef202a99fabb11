"""Defines the inputs of `daybreak plan`: the traffic to serve, and the latency and device limits to meet."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    """Describes the average request, and how many arrive per second. A rate of 0 means one at a time."""

    input_len: int
    output_len: int
    prefix_len: int = 0  # Additional prompt tokens before the input, which store nodes have cached.
    cache_seconds: float = 600.0  # How long store nodes must keep what is written to them.
    images: int = 0
    image_size: tuple[int, int] = 1024, 1024
    request_rate: float = 0.0


@dataclass(frozen=True)
class Target:
    """Holds the limits on mean latency, in seconds, and on the number of devices. None means no limit."""

    ttft: float | None = None
    tpot: float | None = None
    max_devices: int | None = None
