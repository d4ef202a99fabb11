"""The report: plain lines, printed as they come, so that a crash still leaves something to paste."""

from collections import Counter
from typing import Literal

Verdict = Literal["ok", "note", "FAIL"]


class DoctorReport:
    def __init__(self) -> None:
        self._verdicts: Counter[Verdict] = Counter()

    @property
    def has_failed(self) -> bool:
        return self._verdicts["FAIL"] > 0

    def heading(self, text: str) -> None:
        print(f"\n{text}" if self._verdicts else text, flush=True)

    def check(self, subject: str, finding: str, verdict: Verdict = "ok") -> None:
        self._verdicts[verdict] += 1
        print(f"  {verdict:4}  {subject:12}  {finding}", flush=True)

    def begin_row(self, text: str) -> None:
        """If the device hangs or kills the process, the last line names the culprit."""
        print(f"  {text}", end="", flush=True)

    def end_row(self, text: str, verdict: Verdict, remark: str | None) -> None:
        self._verdicts[verdict] += 1
        print(f"{text}  {verdict}{f': {remark}' if remark else ''}", flush=True)

    def conclude(self) -> None:
        counts = self._verdicts
        print(f"\n{counts['ok']} passed, {counts['FAIL']} failed, {counts['note']} noted.")
