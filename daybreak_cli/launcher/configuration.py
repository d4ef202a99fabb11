"""Builds `Settings` from the command line, the environment and a config file, in that order of precedence.

Each value keeps its origin, so that an error can name the flag, variable or key that the user has to change.
"""

import difflib
import logging
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from daybreak_cli.launcher.flags import FLAGS, Flag
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_core.settings.fields import GATEWAY
from daybreak_core.text import read_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RawValue:
    """Holds a value that the user gave, before validation, with where it came from."""

    value: Any
    # The flag, variable or key as the user wrote it, for messages.
    origin: str
    # The folder from which a relative path starts.
    folder: Path = Path()


def resolve(options: Mapping[str, Any], config: str | None, environment: Mapping[str, str]) -> Settings:
    """Merge the command line, the environment and the config file into validated `Settings`.

    The command line overrides the environment, which overrides the file. An option that the chosen --role
    does not use gives a warning if it is on the command line.

    `options` holds the command line's values by field name, with None for those not given. `config` is the
    file's path, and None means the one in DAYBREAK_CONFIG, if that is set. Raises SetupError for a bad value
    or combination.
    """
    if config == "":
        raise SetupError("--config is empty. Give it a file, or leave it out.")
    config = config or environment.get("DAYBREAK_CONFIG")
    command_line = {
        name: RawValue(value, FLAGS[name].spelling) for name, value in options.items() if value is not None
    }
    given = (_read_file(Path(os.path.expanduser(config))) if config else {}) | _read_environment(environment)
    given |= command_line
    values = {name: validated(FLAGS[name], entry) for name, entry in given.items()}

    role = values.get("role")
    if role and "redis" not in values and not values.get("prepare_only"):
        raise SetupError("--role needs --redis, the server through which the services find each other.")
    if "join" in values:
        _check_joining(given, command_line)
    for name in values:
        if FLAGS[name].ignored_because and values[name]:
            logger.warning("%s has no effect: %s.", FLAGS[name].spelling, FLAGS[name].ignored_because)
        elif (role or "mesh") in FLAGS[name].used_by or values[name] is False:
            continue
        elif role is None:
            raise SetupError(f"{given[name].origin} is for one service. Add --role, or leave it out.")
        elif name in command_line:  # A file or an environment is often shared by all the roles.
            logger.warning("%s has no effect with --role %s.", FLAGS[name].spelling, role)
    return Settings(**values)


def _check_joining(given: Mapping[str, RawValue], command_line: Mapping[str, RawValue]) -> None:
    """Raise a SetupError for an option that conflicts with --join, and warn of gateway-only flags.

    `given` holds the user's values from all sources, and `command_line` only those from the command line.
    """
    for name, entry in given.items():
        if name in ("role", "redis", "mesh_token"):
            raise SetupError(
                f"--join starts workers with that mesh's own settings. Leave {entry.origin} out."
            )
        needs_gateway = FLAGS[name].used_by == GATEWAY or name == "metrics_port"
        if needs_gateway and name in command_line and name != "api_key":
            logger.warning("%s has no effect with --join, which starts no gateway.", entry.origin)


def _read_environment(environment: Mapping[str, str]) -> dict[str, RawValue]:
    found = {}
    for flag in FLAGS.values():
        value = environment.get(flag.variable, "")
        # Kubernetes sets NAME_PORT=tcp://... for each Service, such as one named daybreak.
        injected = flag.variable.endswith("_PORT") and value.startswith("tcp://")
        # An empty secret is usually a failed substitution, so it is kept here and refused by `validated`.
        is_set = flag.variable in environment if flag.guards_access else bool(value.strip())
        if is_set and not injected:
            # A secret that was made from a file often ends in a newline.
            found[flag.name] = RawValue(value.strip(), flag.variable)
    return found


def _read_file(path: Path) -> dict[str, RawValue]:
    try:
        table = tomllib.loads(read_text(path, "--config"))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f'{path} is not valid TOML: {error}. Write lines like: dtype = "float32"') from error
    found: dict[str, RawValue] = {}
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
        found[name] = RawValue(value, f"{key} in {path}", path.parent)
    return found


def validated(flag: Flag, given: RawValue) -> Any:
    """Return the user's value parsed as the flag's type.

    The value of a FILE or DIR option is made absolute, starting from `given.folder`, and so is a config
    file's model if it names a folder there. A blank or invalid value raises SetupError, whose message names
    the value's origin and does not quote the value of a secret flag.
    """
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
