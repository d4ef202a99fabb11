"""Runs a benchmark's rounds against one server or two, and writes the report."""

import asyncio
import contextlib
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.text import Text

from daybreak_cli.tools.bench import report
from daybreak_cli.tools.bench.load import BenchClient, RoundTiming
from daybreak_cli.tools.bench.workload import Arrival, BenchWorkload, generate_round
from daybreak_core.errors import SetupError

JSON_VERSION = 1


def run_benchmark(
    servers: Sequence[BenchClient],
    workload: BenchWorkload,
    corpus: Sequence[str] | None,
    rounds: int,
    seed: int,
    limits: Mapping[str, float],
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    """Run the rounds, print the table, and write the JSON and plot files if they were asked for.

    `corpus` holds the words to take prompts from, and None means random common words. `limits` holds the
    goodput limits in milliseconds. If any request failed, a SetupError is raised after the report.
    """
    rng = random.Random(seed)
    timed = asyncio.run(
        _run_rounds(servers, workload, [generate_round(workload, corpus, rng) for _ in range(rounds)])
    )
    results = [report.summarize(s.url, s.model, own, limits) for s, own in zip(servers, timed, strict=True)]
    Console().print(report.table(results))
    try:
        if json_path:
            content = {
                "version": JSON_VERSION,
                "workload": asdict(workload) | {"rounds": rounds, "seed": seed, "goodput_ms": limits},
                "servers": list(map(asdict, results)),
                "advantage": report.advantages(*results) if len(results) == 2 else None,
            }
            json_path.write_text(json.dumps(content, indent=2) + "\n")
        if plot_path:
            report.plot(results, plot_path)
    except OSError as error:
        raise SetupError(f"Cannot write {error.filename}: {error.strerror}. Choose another place.") from error
    if failures := [f"{count} at {r.url} ({reason})" for r in results for reason, count in r.errors.items()]:
        raise SetupError(f"Requests failed, and are left out of the figures: {'; '.join(failures)}.")


async def _run_rounds(
    servers: Sequence[BenchClient], workload: BenchWorkload, rounds_to_send: Sequence[Sequence[Arrival]]
) -> list[list[RoundTiming]]:
    """Send each round of requests to each server in turn, so that only one server is under load at a time.

    Each server first gets one untimed warm-up request. Return the timings, indexed by server and then by
    round.
    """
    timed: list[list[RoundTiming]] = [[] for _ in servers]
    async with contextlib.AsyncExitStack() as stack:
        for server in servers:
            await stack.enter_async_context(server)
            await server.warm_up(workload)
        for number, arrivals in enumerate(rounds_to_send, 1):
            for server, rounds in zip(servers, timed, strict=True):
                Console(stderr=True).print(Text(f"Round {number} of {len(rounds_to_send)}: {server.url}"))
                rounds.append(await server.run(arrivals, workload))
    return timed
