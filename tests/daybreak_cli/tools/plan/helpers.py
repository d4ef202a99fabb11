"""Runs `daybreak` commands in the test's own process, which has already imported torch."""

import json
from unittest import mock

from typer.testing import CliRunner

from daybreak_cli.main import app


def run(*arguments):
    """Run a `daybreak` command and return its result. Exceptions such as SetupError propagate."""
    # The log handler would outlive the stream that CliRunner captures.
    with mock.patch("daybreak_cli.commands.plan.configure_logging"):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments, status=0):
    """Run a command with `--json`, check its exit status, and return the parsed output."""
    result = run(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)
