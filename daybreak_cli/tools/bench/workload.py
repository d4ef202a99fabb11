"""Generates the prompts of a benchmark round, and the time at which each is sent."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from daybreak_core.errors import SetupError
from daybreak_core.text import read_text

# Each word is one token in common vocabularies, so prompt lengths are right without the server's tokenizer.
COMMON_WORDS = (  # noqa: SIM905
    "the of and to in is that it was for on are as with they at be this from have or by one had not but "
    "what all were when we there can an your which their said if do will each about how up out them then "
    "she many some so these would other into has more her two like him see time could no make than first "
    "been its who now people my made over did down only way find use may water long little very after "
    "words called just where most know"
).split()
# Each passage of a corpus starts with this many random words, so that it misses the prefix cache.
SALT_WORDS = 4


@dataclass(frozen=True)
class BenchWorkload:
    """Describes the requests of one round. Prompt lengths are in words, and `output_len` is in tokens.

    A prompt is `prefix_len` words that the whole round shares, followed by `input_len` words of its own.
    """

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
    """Holds one prompt and the time at which to send it."""

    prompt: str
    seconds: float  # From the start of the round.


def generate_round(
    workload: BenchWorkload, corpus: Sequence[str] | None, rng: random.Random
) -> list[Arrival]:
    """Generate the prompts of one benchmark round, each with the time at which to send it.

    All prompts start with the same `workload.prefix_len` words, which are drawn anew for each round. Arrivals
    are Poisson if the workload has a request rate, and otherwise all at time 0. The prefix and each prompt's
    own part are random passages of `corpus` that begin with `SALT_WORDS` random words, or are all random
    common words if `corpus` is None.
    """

    def words(count: int) -> list[str]:
        if corpus is None:
            return rng.choices(COMMON_WORDS, k=count)
        start = rng.randrange(len(corpus))
        passage = [corpus[(start + offset) % len(corpus)] for offset in range(count)]
        return (rng.choices(COMMON_WORDS, k=SALT_WORDS) + passage)[:count]

    prefix, rate = words(workload.prefix_len), workload.request_rate
    gaps = [rng.expovariate(rate) if rate else 0.0 for _ in range(workload.num_prompts - 1)]
    return [Arrival(" ".join(prefix + words(workload.input_len)), at) for at in accumulate(gaps, initial=0.0)]


def read_corpus(path: Path) -> list[str]:
    """Return the words of the `--text` file."""
    words = read_text(path, "--text").split()
    if not words:
        raise SetupError(f"--text {path} has no words. Give another file, or leave it out.")
    return words
