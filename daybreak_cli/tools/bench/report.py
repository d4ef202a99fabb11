"""From timed requests to figures, and from figures to a table and a plot."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from daybreak_cli.tools.bench.load import Outcome, Round

# By name in the JSON. A title that ends in "(ms)" is better when lower.
TITLES = {
    "ttft_median_ms": "Time to first token, median (ms)",
    "ttft_p99_ms": "Time to first token, p99 (ms)",
    "gap_median_ms": "Token gap, median (ms)",
    "gap_p99_ms": "Token gap, p99 (ms)",
    "output_tokens_per_second": "Output tokens a second",
    "total_tokens_per_second": "All tokens a second",
    "requests_per_second": "Requests a second",
    "goodput": "Goodput (requests a second)",
}

Figures = dict[str, float | None]


@dataclass(frozen=True)
class Result:
    url: str
    model: str | None
    completed: int
    errors: Mapping[str, int]
    prompt_tokens: int
    output_tokens: int
    figures: Figures  # Of all rounds together.
    rounds: Sequence[Figures]


def summarize(url: str, model: str | None, rounds: Sequence[Round], limits: Mapping[str, float]) -> Result:
    outcomes = [outcome for each in rounds for outcome in each.outcomes]
    done = [outcome for outcome in outcomes if outcome.error is None]
    return Result(
        url,
        model,
        completed=len(done),
        errors=dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
        prompt_tokens=sum(outcome.prompt_tokens for outcome in done),
        output_tokens=sum(outcome.output_tokens for outcome in done),
        figures=_figures(Round(sum(each.seconds for each in rounds), outcomes), limits),
        rounds=[_figures(each, limits) for each in rounds],
    )


def _figures(timed: Round, limits: Mapping[str, float]) -> Figures:
    done = [outcome for outcome in timed.outcomes if outcome.error is None]
    waits = {
        "ttft": [outcome.chunk_times[0] for outcome in done],
        "gap": [later - earlier for outcome in done for earlier, later in pairwise(outcome.chunk_times)],
    }
    figures: Figures = {
        f"{name}_{label}_ms": 1000 * float(np.percentile(seconds, percent)) if seconds else None
        for name, seconds in waits.items()
        for label, percent in (("median", 50), ("p99", 99))
    }
    counts = {
        "output_tokens_per_second": sum(outcome.output_tokens for outcome in done),
        "total_tokens_per_second": sum(outcome.prompt_tokens + outcome.output_tokens for outcome in done),
        "requests_per_second": len(done),
        "goodput": sum(_meets(outcome, limits) for outcome in done),
    }
    return figures | {name: count / timed.seconds for name, count in counts.items()}


def _meets(outcome: Outcome, limits: Mapping[str, float]) -> bool:
    first, last = outcome.chunk_times[0], outcome.seconds
    seconds = {"ttft": first, "tpot": (last - first) / max(outcome.output_tokens - 1, 1), "e2el": last}
    return all(1000 * seconds[name] <= limit for name, limit in limits.items())


def advantages(first: Result, second: Result) -> Figures:
    """Above 1 where the first is better. Each is the median over rounds, which ran side by side in time."""

    def advantage(name: str) -> float | None:
        pairs = [(ours[name], theirs[name]) for ours, theirs in zip(first.rounds, second.rounds, strict=True)]
        known = [
            (b, a) if name.endswith("_ms") else (a, b) for a, b in pairs if a is not None and b is not None
        ]
        ratios = [better / worse if worse else math.inf for better, worse in known if better or worse]
        return statistics.median(ratios) if ratios and math.isfinite(statistics.median(ratios)) else None

    return {name: advantage(name) for name in TITLES}


def table(results: Sequence[Result]) -> Table:
    columns = [(result.url, result.figures) for result in results]
    if len(results) == 2:
        columns.append(("Advantage", advantages(*results)))
    shown = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title, _ in columns:
        shown.add_column(Text(title), justify="right", overflow="fold")
    for name, title in TITLES.items():
        shown.add_row(
            title, *("-" if figures[name] is None else f"{figures[name]:,.2f}" for _, figures in columns)
        )
    shown.add_row("Completed, failed", *(f"{r.completed}, {sum(r.errors.values())}" for r in results))
    shown.add_row("Prompt, output tokens", *(f"{r.prompt_tokens}, {r.output_tokens}" for r in results))
    return shown


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure  # An optional dependency.

    figure = Figure(figsize=(13, 5.5), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(2, 4).flat, TITLES.items(), strict=True):
        for place, result in enumerate(results):
            axes.bar_label(axes.bar(place, result.figures[name] or 0, label=result.url), fmt="{:,.1f}")
        axes.set(title=title, xticks=[], ymargin=0.15)
    legend = figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path)
