"""Declares `daybreak rollout`."""

from pathlib import Path
from typing import Annotated

import typer

from daybreak_cli.commands.shared_options import DEFAULT_URL, ApiKeyOption, JsonOption, UrlOption
from daybreak_core.errors import SetupError

ROLLED_BACK_STATUS = 3
CANARY_OPTIONS = ("shares", "stage_seconds", "min_requests", "prompts", "min_similarity", "max_slowdown")


def rollout(
    context: typer.Context,
    revision: Annotated[str, typer.Argument(metavar="REVISION", help="The new workers' --revision-name.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model, if there are several.")
    ] = None,
    shares: Annotated[
        str, typer.Option(metavar="LIST", help="The percentage of new conversations in each stage.")
    ] = "10,50",
    stage_seconds: Annotated[
        float, typer.Option(metavar="SECONDS", help="The minimum time for a stage.")
    ] = 60,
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
    force: Annotated[
        bool, typer.Option("--force", help="Give it all traffic now, with no canary phase.")
    ] = False,
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Try a new revision of a model on part of the traffic, then promote the revision or roll it back.

    The exit status is 0 if the revision was promoted, 3 if it was rolled back, and 1 on an error.
    """
    from daybreak_cli.http import HttpClient
    from daybreak_cli.tools.rollout.canary import RolloutConfig
    from daybreak_cli.tools.rollout.checks import MIN_LATENCY_SAMPLES
    from daybreak_cli.tools.rollout.prompts import read_prompts
    from daybreak_cli.tools.rollout.run import print_result, run_rollout

    if force:
        _reject_canary_options(context)
    _check_range("--stage-seconds", stage_seconds, 0, 86_400)
    _check_range("--min-requests", min_requests, MIN_LATENCY_SAMPLES, 10**6)
    _check_range("--min-similarity", min_similarity, 0, 1)
    _check_range("--max-slowdown", max_slowdown, 1, 10**6)
    fixed = read_prompts(prompts) if prompts else []
    config = RolloutConfig(
        _parse_shares(shares), stage_seconds, min_requests, min_similarity, max_slowdown, fixed
    )

    result = run_rollout(HttpClient(url, api_key, model), revision, config, force=force)
    print_result(result, as_json=as_json)
    if not result.is_promoted:
        raise typer.Exit(ROLLED_BACK_STATUS)


def _reject_canary_options(context: typer.Context) -> None:
    for name in CANARY_OPTIONS:
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise SetupError(
                f"--force skips the canary phase, so --{name.replace('_', '-')} has no effect. Leave one out."
            )


def _check_range(flag: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise SetupError(f"{flag} is {value:g}. Give a value from {low:,} to {high:,}.")


def _parse_shares(text: str) -> list[float]:
    """Parse rising percentages, such as "10,50", into fractions."""
    try:
        shares = [float(part.removesuffix("%")) / 100 for part in text.replace(",", " ").split()]
    except ValueError:
        shares = []
    if not shares or not all(0 < share < 1 for share in shares) or shares != sorted(set(shares)):
        raise SetupError(
            f"--shares is {text!r}. Give rising percentages above 0 and below 100, such as 10,50."
        )
    return shares
