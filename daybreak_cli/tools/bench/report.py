"""Computes latency and throughput figures from timed requests, and shows them as a table or a plot."""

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

from daybreak_cli.tools.bench.load import RequestTiming, RoundTiming

# Each figure's title, by its name in the JSON. Lower is better for times, and higher for the others.
TITLES = {
    "ttft_median_ms": "Time to first token, median (ms)",
    "ttft_p99_ms": "Time to first token, p99 (ms)",
    "gap_median_ms": "Inter-token latency, median (ms)",
    "gap_p99_ms": "Inter-token latency, p99 (ms)",
    "output_tokens_per_second": "Output tokens per second",
    "total_tokens_per_second": "All tokens per second",
    "requests_per_second": "Requests per second",
    "goodput": "Goodput (requests per second)",
}

Figures = dict[str, float | None]


@dataclass(frozen=True)
class BenchResult:
    """Holds one server's request and token counts, latency and throughput, as the JSON report has them."""

    url: str
    model: str | None
    completed: int
    errors: Mapping[str, int]
    prompt_tokens: int
    output_tokens: int
    figures: Figures  # Over all rounds together.
    rounds: Sequence[Figures]


def summarize(
    url: str, model: str | None, rounds: Sequence[RoundTiming], limits: Mapping[str, float]
) -> BenchResult:
    """Compute one server's latency and throughput metrics, for each round and over all rounds.

    `limits` maps "ttft", "tpot" or "e2el" to the milliseconds that a request may take and still count as
    goodput. With no limits, every completed request counts. Failed requests are only counted in `errors`.
    """
    outcomes = [outcome for each in rounds for outcome in each.outcomes]
    done = [outcome for outcome in outcomes if outcome.error is None]
    return BenchResult(
        url,
        model,
        completed=len(done),
        errors=dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
        prompt_tokens=sum(outcome.prompt_tokens for outcome in done),
        output_tokens=sum(outcome.output_tokens for outcome in done),
        figures=_figures(RoundTiming(sum(each.seconds for each in rounds), outcomes), limits),
        rounds=[_figures(each, limits) for each in rounds],
    )


def _figures(timed: RoundTiming, limits: Mapping[str, float]) -> Figures:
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
        "goodput": sum(_meets_limits(outcome, limits) for outcome in done),
    }
    return figures | {name: count / timed.seconds for name, count in counts.items()}


def _meets_limits(outcome: RequestTiming, limits: Mapping[str, float]) -> bool:
    first, last = outcome.chunk_times[0], outcome.seconds
    seconds = {"ttft": first, "tpot": (last - first) / max(outcome.output_tokens - 1, 1), "e2el": last}
    return all(1000 * seconds[name] <= limit for name, limit in limits.items())


def advantages(first: BenchResult, second: BenchResult) -> Figures:
    """Return, for each latency and throughput metric, how many times better `first` is than `second`.

    A value above 1 favours `first`. Each value is the median of the per-round ratios, since the two servers
    ran each round back to back. A value is None if no round gives a ratio, or if the median is infinite.
    """

    def advantage(name: str) -> float | None:
        pairs = [(ours[name], theirs[name]) for ours, theirs in zip(first.rounds, second.rounds, strict=True)]
        known = [
            (b, a) if name.endswith("_ms") else (a, b) for a, b in pairs if a is not None and b is not None
        ]
        ratios = [better / worse if worse else math.inf for better, worse in known if better or worse]
        return statistics.median(ratios) if ratios and math.isfinite(statistics.median(ratios)) else None

    return {name: advantage(name) for name in TITLES}


def table(results: Sequence[BenchResult]) -> Table:
    """Return a table of the metrics, with a column for each server. Two servers also get a ratio column."""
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


def plot(results: Sequence[BenchResult], path: Path) -> None:
    """Save an image to `path` that has a bar chart for each metric, with one bar for each server."""
    from matplotlib.figure import Figure  # An optional dependency.

    figure = Figure(figsize=(13, 5.5), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(2, 4).flat, TITLES.items(), strict=True):
        for index, result in enumerate(results):
            axes.bar_label(axes.bar(index, result.figures[name] or 0, label=result.url), fmt="{:,.1f}")
        axes.set(title=title, xticks=[], ymargin=0.15)
    legend = figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path)
