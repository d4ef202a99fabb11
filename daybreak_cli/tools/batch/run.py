"""Sends a batch's records to a gateway, several at a time, and stores each result as it arrives."""

import asyncio
import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from daybreak_cli.http import ApiError, HttpClient, Json, is_transient, map_concurrently, with_retries
from daybreak_cli.tools.batch.records import BatchRecord, read_records
from daybreak_cli.tools.batch.results import ResultFile
from daybreak_core.errors import SetupError

MAX_FAILURES_SHOWN = 5
# The gateway's limit. It would close the connection on a larger body, which looks like an outage.
MAX_BODY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class BatchSummary:
    """Holds the number of records in a finished batch, and each failure's message by its line number."""

    num_records: int
    failures: dict[int, str]


def run_batch(url: str, api_key: str | None, requests: Path, out: Path, max_concurrency: int) -> BatchSummary:
    """Send each request in the file `requests` to the gateway, and write the results to the file `out`.

    Requests that already have a successful result in `out` are skipped. At the end, `out` is sorted into the
    order of the input. A request that fails is recorded and the batch goes on, but an outage that outlasts
    the retries raises a SetupError, and leaves the results so far in `out`.
    """
    records = read_records(requests)
    if out.exists() and out.samefile(requests):
        raise SetupError("--out is the input file. Give another.")

    async def run() -> dict[int, str]:
        async with HttpClient(url, api_key) as client:
            await client.call("/v1/models", read_timeout=10)  # A wrong URL or key fails at once.
            with contextlib.closing(ResultFile(out, records)) as results:
                try:
                    failures = await _answer_pending(client, records, results, max_concurrency)
                except (asyncio.CancelledError, SetupError):  # Ctrl-C arrives as a cancellation.
                    done = f"{sum(record in results for record in records):,} of {len(records):,}"
                    _print_safely(f"Stopped with {done} results in {out}. Run it again to continue.")
                    raise
                results.rewrite_in_order()
        return failures

    return BatchSummary(len(records), asyncio.run(run()))


def print_summary(summary: BatchSummary, out: Path) -> None:
    """Print the first few failures and the totals to standard error."""
    failures = summary.failures
    for line in sorted(failures)[:MAX_FAILURES_SHOWN]:
        _print_safely(f"Line {line}: {failures[line]}")
    _print_safely(f"{out}: {summary.num_records - len(failures):,} answered, {len(failures):,} failed.")


async def _answer_pending(
    client: HttpClient, records: Sequence[BatchRecord], results: ResultFile, max_concurrency: int
) -> dict[int, str]:
    """Send each request that has no result yet, and add the outcome to `results`.

    Return the error message of each failed request, by its line number in the input file.
    """
    pending, failures = [record for record in records if record not in results], {}
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, disable=not sys.stderr.isatty()
    ) as progress:
        bar = progress.add_task("", total=len(records), completed=len(records) - len(pending))

        async def answer(record: BatchRecord) -> None:
            response, error = await _send(client, record)
            results.add(record, response, error)
            if error:
                failures[record.line] = error["message"]
            progress.advance(bar)

        await map_concurrently(answer, pending, max_concurrency)
    return failures


async def _send(client: HttpClient, record: BatchRecord) -> tuple[Json | None, Json | None]:
    """Send one request of the batch, and return the `response` and `error` fields of its output line.

    An invalid or oversized line is not sent, and gets only an `error`. An API error that is not transient,
    such as a 400 or a 500, is returned too. A server outage that outlasts the retries is raised instead, so
    that the batch stops and the request is not marked as failed.
    """
    too_large = f"It is over {MAX_BODY_BYTES >> 20} MiB. Send less, or smaller images."
    if problem := too_large if len(record.body) > MAX_BODY_BYTES else record.problem:
        return None, {"code": "invalid_line", "message": problem}

    async def post() -> Json:
        reply = await client.call(record.url, record.body, read_timeout=None)
        if "id" not in reply:
            raise client.wrong_format_error()
        return reply

    try:
        body = await with_retries(post, wait_for_capacity=True)
    except ApiError as error:
        if is_transient(error, wait_for_capacity=True):
            raise
        response = {"status_code": error.status, "request_id": error.body.get("id"), "body": error.body}
        return response, {"code": error.code or error.body["error"]["type"], "message": str(error)}
    return {"status_code": 200, "request_id": body["id"], "body": body}, None


def _print_safely(message: str) -> None:
    """Print to standard error, with control characters replaced, since the message may quote the input."""
    print("".join(char if char.isprintable() else "?" for char in message), file=sys.stderr)
