import json
from unittest import mock

from typer.testing import CliRunner

from daybreak_cli.main import app


def run(*arguments):
    """In this process, which has imported torch already. A SetupError comes through."""
    with mock.patch(
        "daybreak_cli.commands.plan.configure_logging"
    ):  # Its handler would outlive the runner's stream.
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments, status=0):
    result = run(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)
