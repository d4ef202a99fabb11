"""Declares `daybreak status`."""

import sys

import typer

from daybreak_cli.commands.shared_options import DEFAULT_URL, ApiKeyOption, JsonOption, UrlOption
from daybreak_cli.output import print_json

CANNOT_SERVE_STATUS = 3


def status(url: UrlOption = DEFAULT_URL, api_key: ApiKeyOption = None, as_json: JsonOption = False) -> None:
    """Show the state and the counters of each service in a running deployment.

    The exit status is 0 if every model can be served, 3 if one cannot, and 1 on an error.
    """
    from daybreak_cli.http import fetch_status
    from daybreak_cli.tools.status import explain_unserved_models, print_status

    reply = fetch_status(url, api_key)
    (print_json if as_json else print_status)(reply)
    if problems := explain_unserved_models(reply, url):
        print(*problems, sep="\n", file=sys.stderr if as_json else sys.stdout)
        raise typer.Exit(CANNOT_SERVE_STATUS)
