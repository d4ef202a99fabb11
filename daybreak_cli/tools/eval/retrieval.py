"""Long-context retrieval: a code is hidden at some depth of a long text, and then asked for."""

import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from rich.text import Text

from daybreak_cli.endpoint import Endpoint
from daybreak_cli.tools.eval.run import Answer, Result, all_empty, ask, below, for_each
from daybreak_core.errors import SetupError

USUAL_LENGTHS = (512, 1024, 2048, 4096, 8192)
# The filler's sentences have one of each.
PARTS = (
    ("The baker", "A sailor", "The teacher", "An old friend", "The gardener", "A traveller"),
    ("walked past", "painted", "talked about", "looked for", "remembered", "waited beside"),
    ("the stone bridge", "a quiet lake", "the town hall", "an apple tree", "the market", "a red barn"),
    ("at dawn.", "in the rain.", "after lunch.", "all winter.", "on the way home.", "before dark."),
)
PLACES = ("library", "harbour", "museum", "station", "bakery", "theatre")
TRIAL_SENTENCES = 8
# Sentences differ in length, so a prompt is aimed a little short of its limit.
FILL = 0.97


@dataclass(frozen=True)
class Plan:
    lengths: Sequence[int]  # Of a prompt and its reply. Empty for the usual ones that fit.
    depths: Sequence[int]  # In percent.
    samples: int
    seed: int
    is_chat: bool
    max_tokens: int


@dataclass(frozen=True)
class Square:
    length: int
    depth: int
    prompt_tokens: int
    accuracy: float


def make_prompt(sentences: int, depth: int, draw: random.Random) -> tuple[str, str]:
    """With the code that it hides."""
    code, place = str(draw.randrange(100_000, 1_000_000)), draw.choice(PLACES)
    filler = [" ".join(map(draw.choice, PARTS)) for _ in range(sentences)]
    filler.insert(round(sentences * depth / 100), f"The secret code of the {place} is {code}.")
    question = f"Question: What is the secret code of the {place}?\nAnswer: The secret code of the {place} is"
    return f"{' '.join(filler)}\n\n{question}", code


async def measure_retrieval(
    server: Endpoint, plan: Plan, context: int | None, at_once: int, least: float | None, plot: Path | None
) -> Result:
    """`context` is the model's, if the server tells it."""
    lengths = plan.lengths or [n for n in USUAL_LENGTHS if n <= (context or n)] or [context or 0]
    if context and max(lengths) > context:
        raise SetupError(f"--lengths has {max(lengths)}, but the model's context is {context}. Lower it.")

    replies: list[str] = []

    async def send(prompt: str, max_tokens: int) -> Answer:
        return await ask(
            server, [{"role": "user", "content": prompt}] if plan.is_chat else prompt, max_tokens
        )

    async def size_of(sentences: int) -> int:
        return (await send(make_prompt(sentences, 0, random.Random(0))[0], 1)).prompt_tokens

    async def attempt(case: tuple[int, int, int]) -> tuple[int, bool]:
        length, depth, _ = case
        draw, room = random.Random(f"{plan.seed} {case}"), length - plan.max_tokens - frame
        prompt, code = make_prompt(int(FILL * room / per_sentence), depth, draw)
        answer = await send(prompt, plan.max_tokens)
        replies.append(answer.text)
        return answer.prompt_tokens, code in re.findall(r"\d+", answer.text.replace(",", ""))

    with server.explained("answer", "Lower --lengths, or for a model with no chat template add --no-chat"):
        # Only its own counts are true of every server's tokenizer and template.
        frame = await size_of(0)
        if min(lengths) < (shortest := 2 * frame + plan.max_tokens):
            raise SetupError(
                f"A length of {min(lengths)} leaves no room for a text. Give {shortest} or more."
            )
        per_sentence = max((await size_of(TRIAL_SENTENCES) - frame) / TRIAL_SENTENCES, 1)
        sentences = max(int(min(max(lengths), 2048) / 2 / per_sentence), 1)
        per_sentence = max((await size_of(sentences) - frame) / sentences, 1)
        cases = list(product(lengths, plan.depths, range(plan.samples)))
        outcomes = dict(zip(cases, await for_each(cases, attempt, at_once), strict=True))
    squares = {}
    for length, depth in product(lengths, plan.depths):
        sizes, found = zip(*(outcomes[length, depth, n] for n in range(plan.samples)), strict=True)
        squares[length, depth] = Square(
            length, depth, round(statistics.fmean(sizes)), statistics.fmean(found)
        )
    grid = [[squares[length, depth].accuracy for length in lengths] for depth in plan.depths]
    accuracy = statistics.fmean(square.accuracy for square in squares.values())
    if plot:
        _plot(plot, str(server.model), lengths, plan.depths, grid)
    return Result(
        f"{accuracy:.0%} of {len(cases)} codes found, by depth and length in tokens",
        (">Depth", *(f">{length:,}" for length in lengths)),
        [(f"{depth}%", *map(_shaded, row)) for depth, row in zip(plan.depths, grid, strict=True)],
        {"accuracy": accuracy, "samples": plan.samples, "seed": plan.seed, "cells": list(squares.values())},
        all_empty(replies) or below(accuracy, least),
    )


def _shaded(accuracy: float) -> Text:
    return Text(f"{accuracy:6.0%}\u00a0", f"black on {_colour(accuracy)}")


def _colour(accuracy: float) -> str:
    """From orange to blue, which every reader can tell apart."""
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
    cells = axes.pcolormesh(*edges, grid, cmap=colours, vmin=0, vmax=1, edgecolors="white")
    figure.colorbar(cells, label="Codes found", format=PercentFormatter(1))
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
