"""Write the files that follow from the settings' fields, or with --check fail if they are stale.

These are the option tables in docs/configuration.md and the `flags` definition in the Helm chart's schema.
"""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from daybreak_cli.launcher.flags import FLAGS, GROUPS, Flag
from daybreak_core.settings.fields import ENGINES, EVERYWHERE, LAUNCHER, ONE_SERVICE, WITH_MODEL, WORKERS

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/configuration.md"
SCHEMA = ROOT / "deploy/helm/daybreak/values.schema.json"

# The chart sets these from values of its own, or they make no sense in a pod. Secrets and certificates are
# left out of the schema as well, since the chart takes them from Kubernetes Secrets.
SET_BY_THE_CHART = {
    "model", "revision", "served_model_name", "revision_name", "prepare_only", "role", "prefill", "decode",
    "join", "listen", "advertise", "port", "grpc_port", "metrics_port", "node_rank", "master_addr",
}  # fmt: skip

ROLE_NAMES = {
    EVERYWHERE: "all",
    WITH_MODEL: "all but kvstore",
    WORKERS: "workers",
    ENGINES: "engines",
    (*WORKERS, "kvstore"): "workers, kvstore",
    (*ENGINES, "kvstore"): "engines, kvstore",
    LAUNCHER: "without `--role`",
    ONE_SERVICE: "with `--role`",
}


def role_names(used_by: tuple[str, ...]) -> str:
    """Return the words with which the page says where a flag has an effect."""
    if used_by in ROLE_NAMES:
        return ROLE_NAMES[used_by]
    roles = ", ".join(role for role in used_by if role not in LAUNCHER)
    return roles if LAUNCHER[0] in used_by else f"with `--role {roles}`"


def table(title: str, group: Iterable[Flag]) -> str:
    """Return a group's section. Roles that all of its flags share stand above the table, not in a column."""
    flags = [flag for flag in group if not flag.hidden]
    rows = [["Option", "Default", "Meaning", "Used by"]]
    for flag in flags:
        value = "" if flag.name == "model" else flag.metavar or "\\|".join(flag.choices)
        option = f"{flag.spelling} {value}".strip()
        rows.append([f"`{option}`", flag.default_text, flag.description, role_names(flag.used_by)])
    heading = f"### {title}\n\n"
    if len({flag.used_by for flag in flags}) == 1:
        heading += f"Used by: {role_names(flags[0].used_by)}.\n\n"
        rows = [row[:-1] for row in rows]
    header, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return heading + header + "|---" * len(rows[0]) + "|\n" + "".join(body) + "\n"


def value_schema(flag: Flag) -> dict[str, Any]:
    """Return the JSON schema of a flag's value in the chart's `options`.

    The chart passes values on as text, so a number may be a string such as "64G", and "" leaves a flag unset.
    """
    if flag.kind is bool:
        return {"type": "boolean"}
    if flag.choices:
        return {"enum": [*flag.choices, ""]}
    schema = TypeAdapter(flag.kind).json_schema()
    if schema["type"] in ("integer", "number"):
        return schema | {"type": [schema["type"], "string"]}
    return {"type": ["string", "number" if schema["type"] == "string" else schema["type"]]}


def schema_properties() -> str:
    """Return the chart's options as members of a JSON object, one on each line."""
    lines = [
        f'        "{flag.spelling[2:]}": {json.dumps(value_schema(flag) | {"description": flag.help})}'
        for flag in FLAGS.values()
        if not (flag.hidden or flag.guards_access or flag.name in SET_BY_THE_CHART)
    ]
    return ",\n".join(lines) + "\n"


def replace_between(path: Path, start: str, end: str, generated: str) -> str:
    """Return a file's text with `generated` in place of what lies between the patterns `start` and `end`."""
    text = path.read_text()
    if not (match := re.search(f"{start}(.*?){end}", text, re.DOTALL | re.MULTILINE)):
        sys.exit(f"{path.relative_to(ROOT)} has lost the lines that enclose its generated part.")
    return text[: match.start(1)] + generated + text[match.end(1) :]


def generated_files() -> dict[Path, str]:
    """Return the up-to-date text of each file that has a generated part."""
    tables = "".join(table(title, group) for title, group in GROUPS.items())
    return {
        PAGE: replace_between(PAGE, r"^<!-- Generated.*?-->\n\n", "^<!--end-->", tables),
        SCHEMA: replace_between(
            SCHEMA, r'^    "flags": .*?"properties": \{\n', r"^      \}", schema_properties()
        ),
    }


def main() -> None:
    for path, text in generated_files().items():
        if "--check" not in sys.argv:
            path.write_text(text)
        elif text != path.read_text():
            sys.exit(f"{path.relative_to(ROOT)} is stale. Run `make settings` and commit the result.")


if __name__ == "__main__":
    main()
