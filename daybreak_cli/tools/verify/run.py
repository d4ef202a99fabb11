"""Runs `daybreak verify` on a live mesh or on a model, and then outputs the report."""

import signal
import sys
from collections.abc import Callable
from pathlib import Path

from daybreak_cli.output import print_json
from daybreak_cli.tools.verify.page import write_page
from daybreak_cli.tools.verify.report import VerifyReport


def run_verify(
    check: Callable[[VerifyReport], None], subject: str, page: Path | None, *, as_json: bool
) -> int:
    """Let `check` fill in a report, print it, write it to `page` as HTML, and return the exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then cleans up as Ctrl-C does.
    report = VerifyReport(subject, is_printed=not as_json)
    check(report)
    if as_json:
        print_json(report.as_json())
    else:
        report.conclude()
    if page:
        write_page(report, page)
        print(f"The report is in {page}.", file=sys.stderr)
    return report.exit_status
