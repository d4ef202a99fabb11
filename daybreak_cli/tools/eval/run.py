"""Holds what the evaluations share: sending requests, checking limits, and printing the result."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

from daybreak_cli.http import HttpClient, Json, map_concurrently
from daybreak_cli.output import Cell, console, print_json, print_table
from daybreak_core.errors import SetupError

JSON_VERSION = 1

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class EvalResult:
    """Holds an evaluation's result in two forms: a table for the terminal, and `figures` for `--json`."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    figures: Json
    shortfall: str | None = None  # Why it failed: a limit was missed, or nothing was measured.


@dataclass(frozen=True)
class ModelAnswer:
    """Holds a reply's text, and the prompt's length as the server counted it."""

    text: str
    prompt_tokens: int


def evaluate(client: HttpClient, measure: Callable[[Json], Awaitable[EvalResult]], as_json: bool) -> int:
    """Run an evaluation, print its result, and return the command's exit status.

    `measure` is called with the model's entry in `/v1/models`, which is empty if the server does not list it.
    The status is 1 if the result has a `shortfall`, and otherwise 0. `client` is closed at the end.
    """

    async def run() -> EvalResult:
        async with client:
            with client.explain_errors("list its models"):
                card = await client.find_model()
            try:
                return await measure(card)
            except SetupError as error:  # Some servers answer to names that they do not list.
                if card or getattr(error.__cause__, "status", None) != HTTPStatus.NOT_FOUND:
                    raise
                message = f"{client.url} does not serve {client.model}. Correct --model, or leave it out."
                raise SetupError(message) from error

    result = asyncio.run(run())
    if as_json:
        head = {"version": JSON_VERSION, "url": client.url, "model": client.model}
        print_json(head | {"passed": not result.shortfall} | result.figures)
    else:
        print_table(f"{client.model}: {result.title}", result.columns, result.rows)
        if result.shortfall:
            console().print(f"FAILED: {result.shortfall}.", style="bold red")
    return 1 if result.shortfall else 0


async def map_with_progress(
    items: Sequence[T], work: Callable[[T], Awaitable[R]], max_concurrency: int
) -> list[R]:
    """Return `await work(item)` for each item, in order, with at most `max_concurrency` calls in flight.

    A terminal shows a progress bar meanwhile. The first exception cancels the other calls and is raised.
    """
    terminal = Console(stderr=True)
    with Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as progress:
        bar = progress.add_task("Requests", total=len(items))

        async def work_and_advance(item: T) -> R:
            result = await work(item)
            progress.advance(bar)
            return result

        return await map_concurrently(work_and_advance, items, max_concurrency)


async def ask(client: HttpClient, prompt: str | list[dict[str, object]], max_tokens: int) -> ModelAnswer:
    """Return the greedy reply to `prompt`, which is either a text to complete or a chat's messages."""
    body = {"model": client.model, "max_tokens": max_tokens, "temperature": 0}
    if isinstance(prompt, str):
        reply = await client.call("/v1/completions", body | {"prompt": prompt})
        text = reply["choices"][0]["text"]
    else:
        reply = await client.call("/v1/chat/completions", body | {"messages": prompt})
        text = reply["choices"][0]["message"].get("content")
    return ModelAnswer(str(text or ""), int(reply["usage"]["prompt_tokens"]))


def empty_shortfall(replies: Iterable[str]) -> str | None:
    """Return a failure message if no reply has any text, as when reasoning uses up every token."""
    if any(reply.strip() for reply in replies):
        return None
    return "every reply is empty, so nothing was measured. For a model that reasons first, raise --max-tokens"


def accuracy_shortfall(accuracy: float, min_accuracy: float | None, what: str = "the accuracy") -> str | None:
    """Return a failure message if `accuracy` is not finite or is below `min_accuracy`, else None.

    A `min_accuracy` of None sets no limit. `what` names the figure in the message.
    """
    if not math.isfinite(accuracy):
        return f"{what} is {accuracy}, so nothing was measured"
    if not min_accuracy or accuracy >= min_accuracy:
        return None
    return f"{what} is {accuracy:.3f}, below --min-accuracy {min_accuracy:g}"
