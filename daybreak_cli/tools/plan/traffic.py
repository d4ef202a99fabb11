"""What a plan is asked to serve."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    """Of an average request."""

    input_len: int
    output_len: int
    prefix_len: int = 0  # Further tokens before the input, which a store node has.
    cache_seconds: float = 600.0
    images: int = 0
    image_size: tuple[int, int] = 1024, 1024
    request_rate: float = 0.0


@dataclass(frozen=True)
class Target:
    """Mean latencies, in seconds."""

    ttft: float | None = None
    tpot: float | None = None
    max_devices: int | None = None
