"""The options of `daybreak rollout`, and what it prints."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from daybreak_cli.http import DEFAULT_URL, ApiKeyOption, UrlOption
from daybreak_cli.output import Cell, JsonOption, print_json, print_table, seconds_text
from daybreak_cli.tools.rollout.admin_client import Link
from daybreak_cli.tools.rollout.canary import RejectedError, Terms, Trial
from daybreak_cli.tools.rollout.checks import FEWEST_TIMES, LATENCIES, Check
from daybreak_cli.tools.rollout.prompts import read_prompts
from daybreak_core.errors import SetupError

ROLLED_BACK_STATUS = 3
TRIAL_OPTIONS = ("shares", "stage_seconds", "min_requests", "prompts", "min_similarity", "max_slowdown")
STYLES = {"pass": "green", "unsure": "yellow", "fail": "red"}


def rollout(
    context: typer.Context,
    revision: Annotated[str, typer.Argument(metavar="REVISION", help="The new workers' --revision-name.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model, if there are several.")
    ] = None,
    shares: Annotated[
        str, typer.Option(metavar="LIST", help="The percentage of new conversations in each stage.")
    ] = "10,50",
    stage_seconds: Annotated[float, typer.Option(metavar="SECONDS", help="The least time for a stage.")] = 60,
    min_requests: Annotated[
        int, typer.Option(metavar="N", help="Conversations that each revision must begin in a stage.")
    ] = 30,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Fixed prompts: a message or a JSON body on each line."),
    ] = None,
    min_similarity: Annotated[
        float, typer.Option(metavar="SHARE", help="How alike the answers must be, from 0 to 1.")
    ] = 0.6,
    max_slowdown: Annotated[
        float, typer.Option(metavar="FACTOR", help="How many times as long the revision may take.")
    ] = 1.5,
    force: Annotated[bool, typer.Option("--force", help="Give it all traffic now, with no trial.")] = False,
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Try a new revision on a share of the traffic, then promote it or roll it back.

    The exit status is 0 if it was promoted, 3 if it was rolled back, and 1 on an error.
    """
    if force:
        _refuse_trial_options(context)
    _check_range("--stage-seconds", stage_seconds, 0, 86_400)
    _check_range("--min-requests", min_requests, FEWEST_TIMES, 10**6)
    _check_range("--min-similarity", min_similarity, 0, 1)
    _check_range("--max-slowdown", max_slowdown, 1, 10**6)
    fixed = read_prompts(prompts) if prompts else []
    terms = Terms(_read_shares(shares), stage_seconds, min_requests, min_similarity, max_slowdown, fixed)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    link = Link(url, api_key, model, revision)
    report = link.begin(force=force)
    checks: list[Check] = []
    reason = "It had no trial."
    if not force:
        trial = Trial(link, terms, revision, report, lambda text: typer.echo(text, err=True))
        report, reason = _conclude(trial, link)
        checks = list(trial.checks.values())
    is_promoted = report["outcome"] == "promoted"
    if as_json:
        outcome = "promoted" if is_promoted else "rolled_back"
        subject = {"model": report["model"], "revision": revision, "stable": report["stable"]}
        print_json({**subject, "outcome": outcome, "reason": reason, "checks": checks})
    else:
        _print_checks(report["model"], revision, checks)
        headline = f"{revision} is {'promoted' if is_promoted else 'rolled back'}."
        print(headline, reason, _describe_stable(report))
    if not is_promoted:
        raise typer.Exit(ROLLED_BACK_STATUS)


def _describe_stable(report: dict[str, Any]) -> str:
    stable, model = report["stable"], report["model"]
    if report["revisions"].get(stable, {}).get("is_ready"):
        return f"Revision {stable} serves {model}."
    return f"{model} cannot be served: its stable revision, {stable}, lacks workers. See `daybreak status`."


def _conclude(trial: Trial, link: Link) -> tuple[dict[str, Any], str]:
    """The gateway's last word, and why."""
    try:
        trial.run()
        report = link.step("promote")
        is_promoted = report["outcome"] == "promoted"
        return report, "It passed every check." if is_promoted else "The gateways had withdrawn it."
    except RejectedError as error:
        reason = str(error)
    except KeyboardInterrupt:
        reason = "The command was interrupted."
    except SetupError as error:
        link.give_up()
        raise SetupError(f"{error} Unless it was promoted, the canary is withdrawn.") from error
    return link.step("roll_back"), reason


def _refuse_trial_options(context: typer.Context) -> None:
    for name in TRIAL_OPTIONS:
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise SetupError(
                f"--force holds no trial, so --{name.replace('_', '-')} has no effect. Leave one out."
            )


def _check_range(flag: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise SetupError(f"{flag} is {value:g}. Give a value from {low:,} to {high:,}.")


def _read_shares(text: str) -> list[float]:
    try:
        shares = [float(part.removesuffix("%")) / 100 for part in text.replace(",", " ").split()]
    except ValueError:
        shares = []
    if not shares or not all(0 < share < 1 for share in shares) or shares != sorted(set(shares)):
        raise SetupError(
            f"--shares is {text!r}. Give rising percentages above 0 and below 100, such as 10,50."
        )
    return shares


def _print_checks(model: str, revision: str, checks: Sequence[Check]) -> None:
    def row(check: Check) -> list[Cell]:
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
