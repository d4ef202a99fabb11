"""Drives a rollout from its first step to a promotion or a rollback, and prints the report."""

import asyncio
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text

from daybreak_cli.http import HttpClient, Json
from daybreak_cli.output import Cell, print_json, print_table, seconds_text
from daybreak_cli.tools.rollout.admin_client import RolloutClient
from daybreak_cli.tools.rollout.canary import CanaryPhase, CanaryRejectedError, RolloutConfig
from daybreak_cli.tools.rollout.checks import LATENCIES, CanaryCheck
from daybreak_core.errors import SetupError

STYLES = {"pass": "green", "unsure": "yellow", "fail": "red"}


@dataclass(frozen=True)
class RolloutResult:
    """Holds how a rollout ended and why. `report` is the gateway's reply to the last step."""

    revision: str
    report: Json
    reason: str
    checks: Sequence[CanaryCheck] = ()

    @property
    def is_promoted(self) -> bool:
        return bool(self.report["outcome"] == "promoted")


def run_rollout(http: HttpClient, revision: str, config: RolloutConfig, *, force: bool) -> RolloutResult:
    """Try `revision` as a canary and promote it or roll it back. With `force`, promote it at once.

    Ctrl-C or SIGTERM during the canary phase rolls the canary back and returns that result. At other times,
    either raises KeyboardInterrupt. An error in the canary phase raises SetupError, after one try at a
    rollback.
    """

    async def run() -> RolloutResult:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, _current_task().cancel)
        async with http:
            client = RolloutClient(http, revision)
            report = await client.begin(force=force)
            if force:
                return RolloutResult(revision, report, "It had no canary phase.")
            phase = CanaryPhase(client, config, revision, report, lambda text: print(text, file=sys.stderr))
            report, reason = await _promote_or_roll_back(phase, client)
            return RolloutResult(revision, report, reason, list(phase.checks.values()))

    try:
        return asyncio.run(run())
    except asyncio.CancelledError:  # SIGTERM came before or after the canary phase.
        raise KeyboardInterrupt from None


async def _promote_or_roll_back(phase: CanaryPhase, client: RolloutClient) -> tuple[Json, str]:
    """Run the canary checks, and promote the new revision if they pass or roll it back if they do not.

    Return the gateway's JSON reply to that last step, and a sentence that explains the outcome. Cancellation
    also rolls back and returns. A SetupError is raised again, after one try at a rollback.
    """
    try:
        await phase.run()
        report = await client.step("promote")
        is_promoted = report["outcome"] == "promoted"
        return report, "It passed every check." if is_promoted else "The gateways had withdrawn it."
    except CanaryRejectedError as error:
        reason = str(error)
    except asyncio.CancelledError:  # Ctrl-C or SIGTERM.
        _current_task().uncancel()
        reason = "The command was interrupted."
    except SetupError as error:
        await client.give_up()
        raise SetupError(f"{error} Unless it was promoted, the canary is withdrawn.") from error
    return await client.step("roll_back"), reason


def _current_task() -> asyncio.Task[object]:
    task = asyncio.current_task()
    assert task
    return task


def print_result(result: RolloutResult, *, as_json: bool) -> None:
    """Print the checks and the outcome, as a table and a sentence or as JSON."""
    report, revision = result.report, result.revision
    if as_json:
        outcome = "promoted" if result.is_promoted else "rolled_back"
        names = {"model": report["model"], "revision": revision, "stable": report["stable"]}
        print_json({**names, "outcome": outcome, "reason": result.reason, "checks": result.checks})
    else:
        _print_checks(report["model"], revision, result.checks)
        headline = f"{revision} is {'promoted' if result.is_promoted else 'rolled back'}."
        print(headline, result.reason, _describe_stable(report))


def _describe_stable(report: Json) -> str:
    stable, model = report["stable"], report["model"]
    if report["revisions"].get(stable, {}).get("is_ready"):
        return f"Revision {stable} serves {model}."
    return f"{model} cannot be served: its stable revision, {stable}, lacks workers. See `daybreak status`."


def _print_checks(model: str, revision: str, checks: Sequence[CanaryCheck]) -> None:
    def row(check: CanaryCheck) -> list[Cell]:
        def shown(value: float) -> str:
            if check.name in LATENCIES.values():
                return seconds_text(value)
            return f"{value:.2f}" if check.stable is None else f"{value:.1%}"

        return [
            f"{100 * check.share:g}%",
            check.name,
            None if check.stable is None else shown(check.stable),
            shown(check.canary),
            f"{'>=' if check.stable is None else '<='} {shown(check.limit)}",
            f"{check.stable_samples:,} / {check.canary_samples:,}",
            None if check.p_value is None else f"{check.p_value:.2g}",
            Text(check.verdict, STYLES[check.verdict]),
        ]

    if checks:
        columns = (">Share", "Check", ">Stable", ">Canary", ">Limit", ">Samples", ">p", "Verdict")
        print_table(f"Revision {revision} of {model}", columns, map(row, checks))
