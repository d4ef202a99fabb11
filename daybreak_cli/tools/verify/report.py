"""Collects the results of `daybreak verify`, and formats them for a terminal or as JSON."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rich.text import Text

from daybreak_cli.output import EXIT_INCOMPLETE, console, print_table
from daybreak_core.errors import SetupError

JSON_VERSION = 1
STYLES = {"ok": "green", "note": "yellow", "skip": "yellow", "FAIL": "bold red"}

Verdict = Literal["ok", "note", "skip", "FAIL"]


@dataclass(frozen=True)
class Check:
    """Holds the result of one check: its verdict, and a description of what was found."""

    name: str
    verdict: Verdict
    finding: str


@dataclass(frozen=True)
class Table:
    """Holds a table of details that is shown below a stage's checks."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float | None]]


@dataclass(frozen=True)
class Divergence:
    """Describes an intermediate tensor that differs from the reference's by more than the tolerance.

    `point` is the tensor's name, such as that of one module's input or output.
    """

    part: str
    layer: int | None  # None for a point before the first layer or after the last.
    point: str
    operators: Sequence[str]  # The operators that ran since the previous compared point, in order.
    phases: Sequence[str]
    row: int  # The row with the largest error: a token position, or an image patch.
    error: float
    limit: float
    values: tuple[float, float] | None = None  # For a scalar point: Daybreak's value and the reference's.

    def __str__(self) -> str:
        layer = "outside the layers" if self.layer is None else f"layer {self.layer}"
        location = f"{self.part} {layer}, {' > '.join(self.operators)}: {self.point}"
        if self.values:
            return f"{location} is {self.values[0]:g}, and {self.values[1]:g} in the reference"
        return (
            f"{location} is off by {self.error:.1e} (limit {self.limit:.1e}) "
            f"in {' and '.join(self.phases)}, worst in row {self.row}"
        )


@dataclass
class VerifyStage:
    """Collects the checks and tables of one stage, such as "Weights" or "Logits"."""

    name: str
    checks: list[Check] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    seconds: float = 0.0
    missing: list[Check] = field(default_factory=list)  # The skipped checks that a pass requires.

    @property
    def failed(self) -> bool:
        return any(check.verdict == "FAIL" for check in self.checks)

    @property
    def passed(self) -> bool:
        return not self.failed and not self.missing

    @property
    def verdict(self) -> Verdict:
        return "FAIL" if self.failed else "skip" if self.missing else "ok"

    def check(self, name: str, passed: bool, finding: str) -> bool:
        """Record a check as passed or failed, and return `passed`."""
        self.checks.append(Check(name, "ok" if passed else "FAIL", finding))
        return passed

    def note(self, name: str, finding: str) -> None:
        """Record a finding that is worth reading, but does not affect the result."""
        self.checks.append(Check(name, "note", finding))

    def skip(self, name: str, reason: str, *, required: bool = True) -> None:
        """Record a check that could not be made. If it is `required`, the result is at best incomplete."""
        self.checks.append(check := Check(name, "skip", reason))
        if required:
            self.missing.append(check)


@dataclass
class VerifyReport:
    """Collects the stages of one run, and derives its overall result.

    The result is "failed" if a check failed, "incomplete" if a required check was skipped, and otherwise
    "passed".
    """

    subject: str
    # Whether to print each stage as it ends, so that a crash still leaves something to read.
    is_printed: bool = False
    facts: dict[str, str] = field(default_factory=dict)
    stages: list[VerifyStage] = field(default_factory=list)
    divergences: list[Divergence] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(stage.passed for stage in self.stages)

    @property
    def failed(self) -> bool:
        return any(stage.failed for stage in self.stages)

    @property
    def verdict(self) -> Verdict:
        return "FAIL" if self.failed else "ok" if self.passed else "skip"

    @property
    def result(self) -> str:
        return "failed" if self.failed else "passed" if self.passed else "incomplete"

    @property
    def exit_status(self) -> int:
        return 1 if self.failed else 0 if self.passed else EXIT_INCOMPLETE

    @property
    def skipped(self) -> list[str]:
        """The distinct names of all skipped checks, whether required or not."""
        names = (check.name for stage in self.stages for check in stage.checks if check.verdict == "skip")
        return list(dict.fromkeys(names))

    @property
    def conclusion(self) -> str:
        """The report's last line: the first failure, else the first required skip, else a summary."""
        checks = [(stage.name, check) for stage in self.stages for check in stage.checks]
        for name, check in checks:
            if check.verdict == "FAIL":
                return f"FAILED at {name.lower()} ({check.name}): {check.finding}"
        passed, notes = (sum(check.verdict == kind for _, check in checks) for kind in ("ok", "note"))
        skipped = f" Not checked: {', '.join(self.skipped)}." if self.skipped else ""
        for stage in self.stages:
            for check in stage.missing:
                return f"INCOMPLETE at {stage.name.lower()} ({check.name}): {check.finding}.{skipped}"
        return f"Passed {passed} checks, with {notes} {'note' if notes == 1 else 'notes'}.{skipped}"

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[VerifyStage]:
        """Add a stage, yield it for the block to fill in, and record how long the block takes.

        A SetupError from the block is suppressed, and recorded as the stage's last, failed check. With
        `is_printed`, the stage's results are printed at the end. Otherwise its name goes to standard error at
        the start.
        """
        self.stages.append(stage := VerifyStage(name))
        if not self.is_printed:
            print(f"{name}...", file=sys.stderr, flush=True)
        start = time.monotonic()
        try:
            yield stage
        except SetupError as error:
            stage.check("stopped", False, str(error))
        stage.seconds = time.monotonic() - start
        if self.is_printed:
            rows = [
                (Text(each.verdict, STYLES[each.verdict]), each.name, each.finding) for each in stage.checks
            ]
            print_table(f"{name} ({stage.seconds:.1f} s)", ("", "", ""), rows)
            for table in stage.tables:
                print_table(table.title, table.columns, table.rows)

    def conclude(self) -> None:
        """Print the end of the report: details of the model and host, the stages not run, and the result."""
        print_table(self.subject, ("", ""), self.facts.items())
        if self.not_run:
            console().print(f"Not run: {', '.join(self.not_run).lower()}.")
        console().print(Text(self.conclusion, STYLES[self.verdict]), soft_wrap=True)

    def as_json(self) -> dict[str, object]:
        return {
            "version": JSON_VERSION,
            "subject": self.subject,
            "passed": self.passed,
            "result": self.result,
            "conclusion": self.conclusion,
            "facts": self.facts,
            "divergences": self.divergences,
            "stages": [vars(stage) | {"passed": stage.passed} for stage in self.stages],
            "skipped": self.skipped,
            "not_run": self.not_run,
        }
