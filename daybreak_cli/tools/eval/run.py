"""What the evaluations share: sending their requests, and giving their result."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

import typer
from rich.console import Console
from rich.progress import Progress

from daybreak_cli.endpoint import Endpoint, Json
from daybreak_cli.output import Cell, console, print_json, print_table
from daybreak_core.errors import SetupError

JSON_VERSION = 1

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Result:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    figures: Json
    shortfall: str | None = None  # Set if it misses a limit that was given, or nothing was measured.


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int


def evaluate(server: Endpoint, measure: Callable[[Json], Awaitable[Result]], as_json: bool) -> None:
    """`measure` gets the model's entry in the server's list."""

    async def run() -> Result:
        async with server:
            with server.explained("list its models"):
                card = await server.find_model()
            try:
                return await measure(card)
            except SetupError as error:  # Some servers answer to names that they do not list.
                if card or getattr(error.__cause__, "status", None) != HTTPStatus.NOT_FOUND:
                    raise
                message = f"{server.url} does not serve {server.model}. Correct --model, or leave it out."
                raise SetupError(message) from error

    result = asyncio.run(run())
    if as_json:
        head = {"version": JSON_VERSION, "url": server.url, "model": server.model}
        print_json(head | {"passed": not result.shortfall} | result.figures)
    else:
        print_table(f"{server.model}: {result.title}", result.columns, result.rows)
        if result.shortfall:
            console().print(f"FAILED: {result.shortfall}.", style="bold red")
    raise typer.Exit(1 if result.shortfall else 0)


async def for_each(items: Sequence[T], work: Callable[[T], Awaitable[R]], at_once: int) -> list[R]:
    """The first failure ends the others."""
    seats, terminal = asyncio.Semaphore(at_once), Console(stderr=True)
    with Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as progress:
        bar = progress.add_task("Requests", total=len(items))

        async def one(item: T) -> R:
            async with seats:
                result = await work(item)
            progress.advance(bar)
            return result

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(one(item)) for item in items]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def ask(server: Endpoint, prompt: str | list[dict[str, object]], max_tokens: int) -> Answer:
    """Greedily, to complete a text or to answer a chat."""
    body = {"model": server.model, "max_tokens": max_tokens, "temperature": 0}
    if isinstance(prompt, str):
        reply = await server.call("/v1/completions", body | {"prompt": prompt})
        text = reply["choices"][0]["text"]
    else:
        reply = await server.call("/v1/chat/completions", body | {"messages": prompt})
        text = reply["choices"][0]["message"].get("content")
    return Answer(str(text or ""), int(reply["usage"]["prompt_tokens"]))


def all_empty(replies: Iterable[str]) -> str | None:
    """Return a failure message if no reply has any text, as when reasoning uses up every token."""
    if any(reply.strip() for reply in replies):
        return None
    return "every reply is empty, so nothing was measured. For a model that thinks first, raise --max-tokens"


def below(accuracy: float, least: float | None, what: str = "the accuracy") -> str | None:
    """Return why `accuracy` does not pass, or None if it does."""
    if not math.isfinite(accuracy):
        return f"{what} is {accuracy}, so nothing was measured"
    if not least or accuracy >= least:
        return None
    return f"{what} is {accuracy:.3f}, below --min-accuracy {least:g}"
