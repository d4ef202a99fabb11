"""Prints the report of `daybreak status`: a table of the running services, and notes on the served models."""

import shlex

from rich import box, filesize
from rich.table import Table
from rich.text import Text

from daybreak_cli.http import Json
from daybreak_cli.output import console
from daybreak_core.settings import DEFAULT_REVISION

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


def print_status(status: Json) -> None:
    """Print a gateway's `/admin/status`: the services, any traffic split between revisions, and warnings."""
    output, services = console(), status["services"]
    output.print(_table(services, output.width))
    for model in status["models"]:
        if len(model["revisions"]) > 1:
            output.print(f"{model['name']}: {', '.join(map(_revision_text, model['revisions']))}")
        if workers := model.get("mismatched_workers"):
            note = f"Not in use, as their weights, --quantization or --dtype differ: {', '.join(workers)}"
            output.print(note, style="yellow")
    if any(service.get("redis_away") for service in services if service["role"] == "gateway"):
        output.print("A gateway cannot reach Redis, so this list of services may be out of date.")
    for service in services:
        if fallbacks := service.get("fallbacks"):
            output.print(f"{service['id']} runs these on the reference backend: {', '.join(fallbacks)}")


def explain_unserved_models(status: Json, url: str) -> list[str]:
    """Return a message for each model that cannot be served, which says what is missing and what to do."""
    unserved = [model for model in status["models"] if model.get("missing_roles")]
    return [_why_unserved(model, status["services"], url) for model in unserved]


def _why_unserved(model: Json, services: list[Json], url: str) -> str:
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


def _revision_text(revision: Json) -> str:
    share = f" with {100 * revision['share']:.3g}%" if revision["share"] else ""
    return f"{revision['name']} is {revision['state']}{share}"


def _table(services: list[Json], width: int) -> Table:
    """Build the table of services. Some lesser columns are dropped if it is over `width` characters wide."""
    columns = {"id": "Service", "state": "State", "address": "Address", "pid": "PID", "backend": "Backend"}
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


def _cell(key: str, service: Json) -> Text:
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
