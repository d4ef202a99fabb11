"""Runs the checks of `daybreak verify`, on a model or on a running deployment, and outputs the report."""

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
    """Call `check` with an empty report to fill in, print that report, and return the exit status.

    `subject` is the report's title, which `check` may replace. The status is 0 for a pass, 1 for a failure,
    and 3 if a required check was skipped. If `page` is given, the report is also written to that file as
    HTML.
    """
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
