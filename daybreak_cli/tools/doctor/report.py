"""Prints the doctor's results line by line, so that a crash still leaves output for a bug report."""

from collections import Counter
from typing import Literal

Verdict = Literal["ok", "note", "FAIL"]


class DoctorReport:
    """Prints the result of each `daybreak doctor` check at once, and counts passes, notes and failures."""

    def __init__(self) -> None:
        self._verdicts: Counter[Verdict] = Counter()

    @property
    def has_failed(self) -> bool:
        return self._verdicts["FAIL"] > 0

    def heading(self, text: str) -> None:
        print(f"\n{text}" if self._verdicts else text, flush=True)

    def check(self, subject: str, finding: str, verdict: Verdict = "ok") -> None:
        """Print and count the result of one check."""
        self._verdicts[verdict] += 1
        print(f"  {verdict:4}  {subject:12}  {finding}", flush=True)

    def begin_row(self, text: str) -> None:
        """Print the start of an operator's table row, before the operator runs.

        If the device then hangs or kills the process, the last line of output names the operator.
        """
        print(f"  {text}", end="", flush=True)

    def end_row(self, text: str, verdict: Verdict, remark: str | None) -> None:
        """Finish the row that `begin_row` started, and count its verdict."""
        self._verdicts[verdict] += 1
        print(f"{text}  {verdict}{f': {remark}' if remark else ''}", flush=True)

    def conclude(self) -> None:
        """Print the number of checks that passed, failed and were noted."""
        counts = self._verdicts
        print(f"\n{counts['ok']} passed, {counts['FAIL']} failed, {counts['note']} noted.")
