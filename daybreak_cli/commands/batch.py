"""The command, its progress bar and its summary."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from daybreak_cli.http import DEFAULT_URL, ApiKeyOption, UrlOption, call_gateway
from daybreak_cli.output import EXIT_INCOMPLETE
from daybreak_cli.tools.batch.records import read_records
from daybreak_cli.tools.batch.results import Results
from daybreak_cli.tools.batch.sender import Sender
from daybreak_core.errors import SetupError

FAILURES_SHOWN = 5


def batch(
    requests: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    out: Annotated[Path, typer.Option(metavar="OUT.jsonl", help="The results. A later run continues it.")],
    max_concurrency: Annotated[
        int, typer.Option(min=1, max=512, metavar="N", help="Requests at a time.")
    ] = 64,
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
) -> None:
    """Answer a file of requests at low priority. After an interruption, run it again to continue.

    The exit status is 0 if every record was answered, 3 if some failed, and 1 if all did.
    """
    records = read_records(requests)
    if out.exists() and out.samefile(requests):
        raise SetupError("--out is the input file. Give another.")
    with call_gateway(url, api_key, "/v1/models", timeout=10) as response:
        if response.status != 200:
            raise SetupError(f"{url} is not a Daybreak gateway (HTTP {response.status}). Correct --url.")
    failures: dict[int, str] = {}
    with contextlib.closing(Results(out, records)) as results:
        pending = [record for record in records if record not in results]
        try:
            with _progress_bar() as bar:
                task = bar.add_task("", total=len(records), completed=len(records) - len(pending))
                for outcome in Sender(url, api_key).send_all(pending, max_concurrency):
                    results.add(outcome.record, outcome.response, outcome.error)
                    if outcome.error:
                        failures[outcome.record.line] = outcome.error["message"]
                    bar.advance(task)
        except (KeyboardInterrupt, SetupError):
            done = sum(record in results for record in records)
            _say(f"Stopped with {done:,} of {len(records):,} results in {out}. Run it again to continue.")
            raise
        results.put_in_order()
    for line in sorted(failures)[:FAILURES_SHOWN]:
        _say(f"Line {line}: {failures[line]}")
    _say(f"{out}: {len(records) - len(failures):,} answered, {len(failures):,} failed.")
    if failures:
        raise typer.Exit(1 if len(failures) == len(records) else EXIT_INCOMPLETE)


def _progress_bar() -> Progress:
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, disable=not sys.stderr.isatty()
    )


def _say(message: str) -> None:
    """A message may quote the file, whose control characters would be commands to the terminal."""
    print("".join(char if char.isprintable() else "?" for char in message), file=sys.stderr)
