"""Passes settings to a child process, such as a rank or the device probe, as one line of JSON."""

import json
import os
from dataclasses import asdict
from typing import get_type_hints

from pydantic import TypeAdapter

from daybreak_core.settings import Settings


def encode_settings(settings: Settings) -> bytes:
    """Return the settings as a line of JSON for a child's standard input, which other users cannot read."""
    return json.dumps(asdict(settings), default=os.fspath).encode() + b"\n"


def decode_settings(line: bytes) -> Settings:
    """Rebuild the settings that `encode_settings` wrote, without validating them again.

    The parent process has validated them, and may since have set values that the validators would refuse,
    such as an empty `mesh_token`.
    """
    plain_types, values = get_type_hints(Settings), json.loads(line)
    return Settings(**{name: TypeAdapter(plain_types[name]).validate_python(values[name]) for name in values})
