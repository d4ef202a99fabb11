"""Rounds in turns against one server or two, and their report."""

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
from daybreak_cli.tools.bench.load import Round, Server
from daybreak_cli.tools.bench.workload import Arrival, Workload, plan_round
from daybreak_core.errors import SetupError

JSON_VERSION = 1


def run_benchmark(
    servers: Sequence[Server],
    workload: Workload,
    corpus: Sequence[str] | None,
    rounds: int,
    seed: int,
    limits: Mapping[str, float],
    json_path: Path | None,
    plot_path: Path | None,
) -> None:
    draw = random.Random(seed)
    timed = asyncio.run(
        _take_turns(servers, workload, [plan_round(workload, corpus, draw) for _ in range(rounds)])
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


async def _take_turns(
    servers: Sequence[Server], workload: Workload, plans: Sequence[Sequence[Arrival]]
) -> list[list[Round]]:
    """Only one server has work at a time, and both get the same requests."""
    timed: list[list[Round]] = [[] for _ in servers]
    async with contextlib.AsyncExitStack() as stack:
        for server in servers:
            await stack.enter_async_context(server)
            await server.warm_up(workload)
        for number, arrivals in enumerate(plans, 1):
            for server, rounds in zip(servers, timed, strict=True):
                Console(stderr=True).print(Text(f"Round {number} of {len(plans)}: {server.url}"))
                rounds.append(await server.run(arrivals, workload))
    return timed
