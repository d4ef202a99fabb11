"""`daybreak status`: what every service of a mesh is doing."""

import json
import shlex
import sys
from typing import Annotated, Any

import typer
from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from daybreak_cli.http import DEFAULT_URL, ApiKeyOption, UrlOption, call_gateway
from daybreak_core.errors import SetupError
from daybreak_core.settings import DEFAULT_REVISION

CANNOT_SERVE_STATUS = 3
STATE_STYLES = {"ready": "green", "unreachable": "red"}
COUNTERS = {
    "running": "Run",
    "waiting": "Wait",
    "prefilled_tokens": "Prefilled",
    "cached_tokens": "Cached",
    "decoded_tokens": "Decoded",
    "kv_bytes_sent": "KV sent",
    "kv_bytes_received": "KV received",
    "kv_blocks_held": "Held",
    "kv_entries": "Stored",
}


def status(
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
) -> None:
    """Show the services of a running mesh, and their counters.

    The exit status is 0 if every model can be served, 3 if one cannot, and 1 on an error.
    """
    reply = fetch_status(url, api_key)
    if as_json:
        print(json.dumps(reply, indent=2))
    else:
        _print_report(reply)
    unserved = [model for model in reply.get("models", ()) if model.get("missing_roles")]
    for model in unserved:
        print(_why_unserved(model, reply["services"], url), file=sys.stderr if as_json else sys.stdout)
    if unserved:
        raise typer.Exit(CANNOT_SERVE_STATUS)


def _why_unserved(model: dict[str, Any], services: list[dict[str, Any]], url: str) -> str:
    ready = {
        (each.get("revision"), each["role"])
        for each in services
        if each.get("model") == model["name"] and each["state"] == "ready"
    }
    needed = {"decode", *model["missing_roles"]}
    others = [each["name"] for each in model["revisions"] if each["name"] != model["revision"]]
    switch = ""
    if usable := [name for name in others if all((name, role) in ready for role in needed)]:
        command = ["daybreak", "rollout", usable[0], "--force", "--model", model["name"], "--url", url]
        switch = f", or switch with `{shlex.join(command)}`"
    return (
        f"{model['name']} cannot be served: its stable revision, {model['revision']}, has no usable "
        f"{' or '.join(model['missing_roles'])} worker. Start one{switch}."
    )


def _print_report(reply: dict[str, Any]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 200)
    console.print(_table(reply["services"], console.width))
    for model in reply.get("models", ()):  # An older gateway lists none.
        if len(model["revisions"]) > 1:
            console.print(Text(f"{model['name']}: {', '.join(map(_revision_text, model['revisions']))}"))
        if workers := model.get("mismatched_workers"):
            note = f"Not in use, as their weights, --quantization or --dtype differ: {', '.join(workers)}"
            console.print(Text(note, "yellow"))
    if any(service.get("redis_away") for service in reply["services"] if service["role"] == "gateway"):
        console.print("A gateway cannot reach Redis, so this list of services may be out of date.")
    for service in reply["services"]:
        if fallbacks := service.get("fallbacks"):
            console.print(
                Text(f"{service['id']} runs these on the reference back end: {', '.join(fallbacks)}")
            )


def fetch_status(url: str, api_key: str | None, timeout: float = 10, verify: bool = True) -> dict[str, Any]:
    with call_gateway(url, api_key, "/admin/status", timeout=timeout, verify=verify) as response:
        body = response.read()
    try:
        reply = json.loads(body)
    except ValueError:
        reply = None
    if response.status == 403 and b"host_not_allowed" in body:
        raise SetupError(f"{url} does not answer to that host name. Add it to the server's --allowed-hosts.")
    if response.status == 403:
        raise SetupError(f"{url} wants an admin key. Give it with --api-key.")
    if not isinstance(reply, dict) or "services" not in reply:
        raise SetupError(
            f"{url} did not answer as a Daybreak gateway (HTTP {response.status}). Correct --url."
        )
    return reply


def _revision_text(revision: dict[str, Any]) -> str:
    share = f" with {100 * revision['share']:.3g}%" if revision["share"] else ""
    return f"{revision['name']} is {revision['state']}{share}"


def _table(services: list[dict[str, Any]], width: int) -> Table:
    """A narrow terminal gets fewer columns, not cut ones."""
    columns = {"id": "Service", "state": "State", "address": "Address", "pid": "PID", "backend": "Back end"}
    columns |= {"model": "Model", "revision": "Revision"} | COUNTERS
    if len({service.get("model") for service in services} - {None}) < 2:
        del columns["model"]
    if {service.get("revision") for service in services} <= {None, DEFAULT_REVISION}:
        del columns["revision"]
    if not any("kv_entries" in service for service in services):
        del columns["kv_entries"]
    cells = {key: [_cell(key, service) for service in services] for key in columns}
    widths = {key: max([len(title), *map(len, cells[key])]) + 2 for key, title in columns.items()}
    for key in ("pid", "backend", "address", "cached_tokens", "kv_bytes_sent", "kv_bytes_received"):
        if sum(widths[shown] for shown in columns) > width:
            del columns[key]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for key, title in columns.items():
        table.add_column(title, justify="right" if key in COUNTERS else "left", no_wrap=True)
    for row in zip(*(cells[key] for key in columns), strict=True):
        table.add_row(*row)
    return table


def _cell(key: str, service: dict[str, Any]) -> Text:
    value = service.get(key)
    if value is None:
        return Text("-", "dim")
    if key == "state":
        return Text(value, STATE_STYLES.get(value, "yellow"))
    if key == "backend" and service.get("device", value) != value:
        return Text(f"{value} on {service['device']}")
    if key.startswith("kv_bytes") and value:
        return Text(filesize.decimal(value))
    return Text(f"{value:,}" if key in COUNTERS else str(value))
