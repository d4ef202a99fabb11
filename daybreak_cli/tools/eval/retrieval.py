"""Measures long-context retrieval (needle in a haystack): a code is hidden in a text and asked for."""

import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from rich.text import Text

from daybreak_cli.http import HttpClient
from daybreak_cli.tools.eval.run import (
    EvalResult,
    ModelAnswer,
    accuracy_shortfall,
    ask,
    empty_shortfall,
    map_with_progress,
)
from daybreak_core.errors import SetupError

DEFAULT_LENGTHS = (512, 1024, 2048, 4096, 8192)
# A filler sentence takes one phrase from each row.
PARTS = (
    ("The baker", "A sailor", "The teacher", "An old friend", "The gardener", "A traveller"),
    ("walked past", "painted", "talked about", "looked for", "remembered", "waited beside"),
    ("the stone bridge", "a quiet lake", "the town hall", "an apple tree", "the market", "a red barn"),
    ("at dawn.", "in the rain.", "after lunch.", "all winter.", "on the way home.", "before dark."),
)
PLACES = ("library", "harbour", "museum", "station", "bakery", "theatre")
PROBE_SENTENCES = 8
# Sentences differ in length, so a prompt is aimed a little short of its limit.
FILL = 0.97


@dataclass(frozen=True)
class RetrievalConfig:
    """Holds the settings of the needle-in-a-haystack test: prompt lengths, needle depths and request options.

    `samples` prompts are sent for each pair of a length and a depth.
    """

    lengths: Sequence[int]  # Prompt plus reply, in tokens. Empty means the default lengths that fit.
    depths: Sequence[int]  # Where the code is, in percent of the text.
    samples: int
    seed: int
    is_chat: bool
    max_tokens: int


@dataclass(frozen=True)
class RetrievalCell:
    """Holds the needle-in-a-haystack accuracy and mean prompt size for one length and needle depth."""

    length: int
    depth: int
    prompt_tokens: int
    accuracy: float


def make_prompt(sentences: int, depth: int, rng: random.Random) -> tuple[str, str]:
    """Return a needle-in-a-haystack prompt, and the six-digit code that is the correct answer.

    The prompt has `sentences` filler sentences, and the code is hidden `depth` percent of the way through
    them.
    """
    code, place = str(rng.randrange(100_000, 1_000_000)), rng.choice(PLACES)
    filler = [" ".join(map(rng.choice, PARTS)) for _ in range(sentences)]
    filler.insert(round(sentences * depth / 100), f"The secret code of the {place} is {code}.")
    question = f"Question: What is the secret code of the {place}?\nAnswer: The secret code of the {place} is"
    return f"{' '.join(filler)}\n\n{question}", code


async def measure_retrieval(
    client: HttpClient,
    config: RetrievalConfig,
    max_model_len: int | None,
    max_concurrency: int,
    min_accuracy: float | None,
    plot: Path | None,
) -> EvalResult:
    """Run the needle-in-a-haystack test, and return the accuracy for each text length and needle depth.

    A heat map is saved to `plot` if that is given. `max_model_len` is None if the server does not report it.

    The result fails if the mean accuracy is below `min_accuracy` (None sets no limit), or if every reply is
    empty.
    """
    lengths = (
        config.lengths or [n for n in DEFAULT_LENGTHS if n <= (max_model_len or n)] or [max_model_len or 0]
    )
    if max_model_len and max(lengths) > max_model_len:
        raise SetupError(
            f"--lengths has {max(lengths)}, but the model's context is {max_model_len}. Lower it."
        )

    replies: list[str] = []

    async def send(prompt: str, max_tokens: int) -> ModelAnswer:
        return await ask(
            client, [{"role": "user", "content": prompt}] if config.is_chat else prompt, max_tokens
        )

    async def size_of(sentences: int) -> int:
        return (await send(make_prompt(sentences, 0, random.Random(0))[0], 1)).prompt_tokens

    async def attempt(case: tuple[int, int, int]) -> tuple[int, bool]:
        length, depth, _ = case
        rng, room = random.Random(f"{config.seed} {case}"), length - config.max_tokens - overhead
        prompt, code = make_prompt(int(FILL * room / per_sentence), depth, rng)
        answer = await send(prompt, config.max_tokens)
        replies.append(answer.text)
        return answer.prompt_tokens, code in re.findall(r"\d+", answer.text.replace(",", ""))

    with client.explain_errors(
        "answer", "Lower --lengths, or for a model with no chat template add --no-chat"
    ):
        # Tokenizers and chat templates differ, so prompts are sized by the server's own token counts.
        overhead = await size_of(0)
        if min(lengths) < (shortest := 2 * overhead + config.max_tokens):
            raise SetupError(
                f"A length of {min(lengths)} leaves no room for a text. Give {shortest} or more."
            )
        per_sentence = max((await size_of(PROBE_SENTENCES) - overhead) / PROBE_SENTENCES, 1)
        sentences = max(int(min(max(lengths), 2048) / 2 / per_sentence), 1)
        per_sentence = max((await size_of(sentences) - overhead) / sentences, 1)
        cases = list(product(lengths, config.depths, range(config.samples)))
        outcomes = dict(zip(cases, await map_with_progress(cases, attempt, max_concurrency), strict=True))
    cells = {}
    for length, depth in product(lengths, config.depths):
        sizes, found = zip(*(outcomes[length, depth, n] for n in range(config.samples)), strict=True)
        cells[length, depth] = RetrievalCell(
            length, depth, round(statistics.fmean(sizes)), statistics.fmean(found)
        )
    grid = [[cells[length, depth].accuracy for length in lengths] for depth in config.depths]
    accuracy = statistics.fmean(cell.accuracy for cell in cells.values())
    if plot:
        _plot(plot, str(client.model), lengths, config.depths, grid)
    return EvalResult(
        f"{accuracy:.0%} of {len(cases)} codes found, by depth and length in tokens",
        (">Depth", *(f">{length:,}" for length in lengths)),
        [(f"{depth}%", *map(_shaded, row)) for depth, row in zip(config.depths, grid, strict=True)],
        {"accuracy": accuracy, "samples": config.samples, "seed": config.seed, "cells": list(cells.values())},
        empty_shortfall(replies) or accuracy_shortfall(accuracy, min_accuracy),
    )


def _shaded(accuracy: float) -> Text:
    return Text(f"{accuracy:6.0%}\u00a0", f"black on {_colour(accuracy)}")


def _colour(accuracy: float) -> str:
    """Return the hex colour for an accuracy, from orange to blue, which suits colour-blind readers too."""
    channels = (round(low + accuracy * (high - low)) for low, high in ((240, 150), (120, 200), (40, 250)))
    return f"#{bytes(channels).hex()}"


def _plot(
    path: Path, title: str, lengths: Sequence[int], depths: Sequence[int], grid: list[list[float]]
) -> None:
    # An optional dependency.
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(3 + 0.9 * len(lengths), 1.5 + 0.5 * len(depths)), layout="constrained")
    axes = figure.subplots()
    colours = LinearSegmentedColormap.from_list("found", [_colour(0), _colour(1)])
    edges = ([place - 0.5 for place in range(len(axis) + 1)] for axis in (lengths, depths))
    heat_map = axes.pcolormesh(*edges, grid, cmap=colours, vmin=0, vmax=1, edgecolors="white")
    figure.colorbar(heat_map, label="Codes found", format=PercentFormatter(1))
    axes.invert_yaxis()
    for row, column in product(range(len(depths)), range(len(lengths))):
        axes.text(column, row, f"{grid[row][column]:.0%}", ha="center", va="center")
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
    axes.set(xlabel="Tokens", ylabel="Depth")
    figure.suptitle(title, parse_math=False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise SetupError(f"Cannot write --plot {path}: {error.strerror}. Choose another place.") from error
