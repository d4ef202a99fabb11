"""The requests of one round, and when each is sent."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

# Each is one token in the usual vocabularies, so lengths hold without knowing the server's.
COMMON_WORDS = (  # noqa: SIM905
    "the of and to in is that it was for on are as with they at be this from have or by one had not but "
    "what all were when we there can an your which their said if do will each about how up out them then "
    "she many some so these would other into has more her two like him see time could no make than first "
    "been its who now people my made over did down only way find use may water long little very after "
    "words called just where most know"
).split()
# A prompt that starts with this many random words is nobody's prefix.
SALT_WORDS = 4


@dataclass(frozen=True)
class Workload:
    num_prompts: int
    input_len: int
    prefix_len: int
    output_len: int
    max_concurrency: int
    request_rate: float | None  # None sends each request as soon as there is room.
    chat: bool
    ignore_eos: bool


@dataclass(frozen=True)
class Arrival:
    prompt: str
    seconds: float  # From the start of the round.


def plan_round(workload: Workload, corpus: Sequence[str] | None, draw: random.Random) -> list[Arrival]:
    def words(count: int) -> list[str]:
        if corpus is None:
            return draw.choices(COMMON_WORDS, k=count)
        start = draw.randrange(len(corpus))
        passage = [corpus[(start + offset) % len(corpus)] for offset in range(count)]
        return (draw.choices(COMMON_WORDS, k=SALT_WORDS) + passage)[:count]

    prefix, rate = words(workload.prefix_len), workload.request_rate
    gaps = [draw.expovariate(rate) if rate else 0.0 for _ in range(workload.num_prompts - 1)]
    return [Arrival(" ".join(prefix + words(workload.input_len)), at) for at in accumulate(gaps, initial=0.0)]
