"""Provides `flag()`, which declares a settings field, and the sets of roles that can use a flag."""

from collections.abc import Callable
from dataclasses import field
from typing import Any, get_args

from daybreak_core.settings.value_types import Role

# Each tuple lists where a flag has an effect. "mesh" stands for `daybreak serve` without --role, which
# launches every service on one host.
LAUNCHER = ("mesh",)
ONE_SERVICE = get_args(Role)
EVERYWHERE = (*LAUNCHER, *ONE_SERVICE)
GATEWAY = (*LAUNCHER, "gateway")
ENGINES = (*LAUNCHER, "prefill", "decode")
WORKERS = (*LAUNCHER, "vision", "prefill", "decode")
WITH_MODEL = (*LAUNCHER, "gateway", "vision", "prefill", "decode")


def flag(
    default: object | Callable[[], object],
    description: str,
    used_by: tuple[str, ...] = EVERYWHERE,
    *,
    metavar: str = "",
    default_text: str = "",
    secret: bool = False,
    guards_access: bool = False,
    hidden: bool = False,
    ignored_because: str = "",
) -> Any:
    """Return a dataclass field that is also a flag of `daybreak serve`.

    Args:
        default: The default value, or a function that returns it.
        description: Markdown for docs/configuration.md. `--help` shows it without links or backticks.
        used_by: The roles in which the flag has an effect.
        metavar: The placeholder for the value. Switches and short lists of choices have none. A value with
            the placeholder FILE or DIR is made an absolute path.
        default_text: Describes the default, where its value does not say enough.
        secret: Keeps the value out of error messages and of `repr`. It implies `guards_access`.
        guards_access: Leaving the flag out removes a protection, so an empty variable is an error.
        hidden: Leaves the flag out of `--help`, the docs and the Helm schema.
        ignored_because: Marks a vLLM flag that is accepted without effect, and gives the reason to log.
    """
    metadata = {
        "description": description,
        "used_by": used_by,
        "metavar": metavar,
        "default_text": default_text or (f"`{default}`" if default and not callable(default) else ""),
        "secret": secret,
        "guards_access": guards_access or secret,
        "hidden": hidden,
        "ignored_because": ignored_because,
    }
    if callable(default):
        return field(default_factory=default, repr=not secret, metadata=metadata)
    return field(default=default, repr=not secret, metadata=metadata)
