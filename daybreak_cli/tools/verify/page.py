"""Writes the report as one self-contained HTML file, with no scripts or external resources."""

from pathlib import Path

from jinja2 import Environment, StrictUndefined

from daybreak_cli.tools.verify.report import VerifyReport
from daybreak_core.errors import SetupError


def write_page(report: VerifyReport, path: Path) -> None:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8")).render(
        report=report
    )
    try:
        path.write_text(page, "utf-8", "replace")
    except OSError as error:
        raise SetupError(f"Cannot write --report {path}: {error.strerror}. Choose another place.") from error
