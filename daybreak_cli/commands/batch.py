"""Declares `daybreak batch`."""

from pathlib import Path
from typing import Annotated

import typer

from daybreak_cli.commands.shared_options import DEFAULT_URL, ApiKeyOption, UrlOption
from daybreak_cli.output import EXIT_INCOMPLETE


def batch(
    requests: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    out: Annotated[Path, typer.Option(metavar="OUT.jsonl", help="The results. A later run continues it.")],
    max_concurrency: Annotated[
        int, typer.Option(min=1, max=512, metavar="N", help="Requests at a time.")
    ] = 64,
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
) -> None:
    """Run a file of requests at low priority. After an interruption, run the command again to continue.

    The exit status is 0 if every record was answered, 3 if some failed, and 1 if all did.

    A request that sets its own priority keeps it. A later run also retries the requests that failed.
    """
    from daybreak_cli.tools.batch.run import print_summary, run_batch

    summary = run_batch(url, api_key, requests, out, max_concurrency)
    print_summary(summary, out)
    if summary.failures:
        raise typer.Exit(1 if len(summary.failures) == summary.num_records else EXIT_INCOMPLETE)
