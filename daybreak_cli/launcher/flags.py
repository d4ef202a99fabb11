"""Describes each field of `Settings` as a `Flag`, with its option name, environment variable and help."""

import re
from dataclasses import Field, dataclass, fields
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from daybreak_core.settings import groups
from daybreak_core.settings.fields import EVERYWHERE


@dataclass(frozen=True)
class Flag:
    """Describes one option of `daybreak serve`: its name, its value's type and its help text.

    The attributes from `metavar` on are documented in `daybreak_core.settings.fields.flag`.
    """

    name: str
    # The pydantic type that validates the value.
    kind: Any
    metavar: str
    description: str
    used_by: tuple[str, ...] = EVERYWHERE
    default_text: str = ""
    secret: bool = False
    guards_access: bool = False
    hidden: bool = False
    ignored_because: str = ""

    @property
    def spelling(self) -> str:
        """Return the flag as it is written on the command line."""
        return "MODEL" if self.name == "model" else "--" + self.name.replace("_", "-")

    @property
    def negation(self) -> str:
        """Return the --no-... spelling of a switch that may be on by default, or else an empty string."""
        return "--no-" + self.spelling[2:] if self.kind is bool and self.default_text else ""

    @property
    def variable(self) -> str:
        """Return the name of the environment variable that sets the flag."""
        return "DAYBREAK_" + self.name.upper()

    @property
    def choices(self) -> tuple[str, ...]:
        """Return the allowed values, or an empty tuple if they are not a fixed list."""
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def help(self) -> str:
        """Return the description and the default as plain text, for `--help`."""
        markdown = self.description + (f" Default: {self.default_text}." if self.default_text else "")
        return re.sub(r"\[(.*?)\]\(.*?\)", r"\1", markdown).replace("`", "")


def _flag_of(field: Field[Any]) -> Flag:
    # A user cannot give None, so a value for a field of type `T | None` is validated as a T.
    members = get_args(field.type)
    return Flag(field.name, members[0] if NoneType in members else field.type, **field.metadata)


GROUPS = {title: tuple(map(_flag_of, fields(group))) for title, group in groups.GROUPS.items()}
FLAGS = {flag.name: flag for group in GROUPS.values() for flag in group}
