"""From the command line, the environment and a config file, in that order of strength, to Settings."""

import difflib
import logging
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from daybreak_cli.launcher.flags import FLAGS, GATEWAY, NOTICES, Flag
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_core.text import read_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Given:
    value: Any
    # As the user wrote it, for messages.
    origin: str
    # What a relative path is relative to.
    folder: Path = Path()


def resolve(options: Mapping[str, Any], config: str | None, environment: Mapping[str, str]) -> Settings:
    """`options` holds the command line's values by flag name, with None for those not given."""
    if config == "":
        raise SetupError("--config is empty. Give it a file, or leave it out.")
    config = config or environment.get("DAYBREAK_CONFIG")
    typed = {name: Given(value, FLAGS[name].spelling) for name, value in options.items() if value is not None}
    given = (_read_file(Path(os.path.expanduser(config))) if config else {}) | _read_environment(environment)
    given |= typed
    values = {name: validated(FLAGS[name], entry) for name, entry in given.items()}

    role = values.get("role")
    if role and "redis" not in values and not values.get("prepare_only"):
        raise SetupError("--role needs --redis, the server through which the services find each other.")
    if "join" in values:
        _check_joining(given, typed)
    for name in values:
        if name in NOTICES and values[name]:
            logger.warning(NOTICES[name])
        elif (role or "mesh") in FLAGS[name].used_by or values[name] is False:
            continue
        elif role is None:
            raise SetupError(f"{given[name].origin} is for one service. Add --role, or leave it out.")
        elif name in typed:  # A file or an environment is often shared by all the roles.
            logger.warning("%s has no effect with --role %s.", FLAGS[name].spelling, role)
    return Settings(**{field.name: values[field.name] for field in fields(Settings) if field.name in values})


def _check_joining(given: Mapping[str, Given], typed: Mapping[str, Given]) -> None:
    for name, entry in given.items():
        if name in ("role", "redis", "mesh_token"):
            raise SetupError(
                f"--join starts workers with that mesh's own settings. Leave {entry.origin} out."
            )
        if name in typed and name != "api_key" and (FLAGS[name].used_by == GATEWAY or name == "metrics_port"):
            logger.warning("%s has no effect with --join, which starts no gateway.", entry.origin)


def _read_environment(environment: Mapping[str, str]) -> dict[str, Given]:
    found = {}
    for flag in FLAGS.values():
        value = environment.get(flag.variable, "")
        # Kubernetes sets NAME_PORT=tcp://... for each Service, such as one named daybreak.
        injected = flag.variable.endswith("_PORT") and value.startswith("tcp://")
        # An empty secret is usually a failed substitution, so it is kept here and refused by `validated`.
        is_set = flag.variable in environment if flag.guards_access else bool(value.strip())
        if is_set and not injected:
            # A secret that was made from a file often ends in a newline.
            found[flag.name] = Given(value.strip(), flag.variable)
    return found


def _read_file(path: Path) -> dict[str, Given]:
    try:
        table = tomllib.loads(read_text(path, "--config"))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f'{path} is not valid TOML: {error}. Write lines like: dtype = "float32"') from error
    found: dict[str, Given] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in FLAGS:
            close = difflib.get_close_matches(name, FLAGS, n=1)
            remedy = "Keys are the flags of `daybreak serve`, outside any [section]."
            if close and not isinstance(value, dict):
                remedy = f"Did you mean {close[0].replace('_', '-')}?"
            raise SetupError(f"{path} has the unknown key {key!r}. {remedy}")
        if name in found:
            raise SetupError(f"{path} sets {key} twice, with dashes and with underscores. Keep one.")
        found[name] = Given(value, f"{key} in {path}", path.parent)
    return found


def validated(flag: Flag, given: Given) -> Any:
    value = given.value
    subject = f"{given.origin} is {'not valid' if flag.secret else repr(value)}"
    if isinstance(value, str):
        path = os.path.abspath(given.folder / os.path.expanduser(value))
        beside_file = flag.name == "model" and given.folder != Path() and os.path.isdir(path)
        if flag.metavar in ("FILE", "DIR") or beside_file:
            value = path
        if not given.value.strip():
            raise SetupError(f"{given.origin} is empty. Give it a value, or leave it out.")
    try:
        return TypeAdapter(flag.kind).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        raise SetupError(f"{subject}: {reason.replace('String should', 'it must')}.") from None
