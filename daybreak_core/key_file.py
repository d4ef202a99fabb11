"""Parses --api-keys-file, the TOML file of tenants and hashed API keys.

docs/deployment.md describes the format.
"""

import contextlib
import hashlib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from daybreak_core.errors import SetupError

VERSION: Final = 1
DEFAULT_TENANT = "default"


def _tenant_name(text: str) -> str:
    if not re.fullmatch("[A-Za-z0-9._-]{1,64}", text):
        raise ValueError("A tenant's name is 1 to 64 letters, digits, dots, dashes and underscores")
    return text


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text.strip()):
        raise ValueError("It must be the key's SHA-256, as 64 hexadecimal digits, and not the key")
    if text.strip().lower() == hash_key(b""):
        raise ValueError("It is the SHA-256 of an empty key")
    return text.strip().lower()


TenantName = Annotated[str, AfterValidator(_tenant_name)]


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class Key(_Table):
    """Holds one `[[keys]]` table: an API key's hash, its tenant, and whether it is an admin key."""

    sha256: Annotated[str, AfterValidator(_digest)]
    tenant: TenantName = DEFAULT_TENANT
    admin: bool = False


class TenantLimits(_Table):
    """Holds a tenant's weight in fair queueing (`share`) and its quotas. A quota of None is unlimited.

    By default, `resumable_bytes_per_minute` is 64 MiB and the other quotas are unlimited.
    """

    share: float = Field(1, ge=0.001, le=1_000_000)
    requests_per_minute: int | None = Field(None, ge=1)
    tokens_per_minute: int | None = Field(None, ge=1)
    # This quota has a default, since one tenant's stream journals could otherwise fill the shared Redis.
    resumable_bytes_per_minute: int | None = Field(64 * 2**20, ge=1)


class KeyFile(_Table):
    """Holds the validated contents of a key file."""

    version: Literal[1]
    keys: list[Key] = []
    tenants: dict[TenantName, TenantLimits] = {}


def hash_key(key: bytes) -> str:
    """Return an API key's SHA-256 in hexadecimal. Keys are long and random, so they need no slow hash."""
    return hashlib.sha256(key).hexdigest()


def intact_keys(text: str) -> set[Key]:
    """Return the API key entries that are still valid in a key file that fails to parse as a whole.

    Each `[[keys]]` table is parsed alone, and invalid ones are skipped.
    """
    keys: set[Key] = set()
    for table in re.split(r"(?m)^(?=[ \t]*\[)", text):
        with contextlib.suppress(tomllib.TOMLDecodeError, ValidationError, KeyError, TypeError):
            keys.update(map(Key.model_validate, tomllib.loads(table)["keys"]))
    return keys


def parse_key_file(text: str, path: Path) -> KeyFile:
    """Parse and validate the text of a key file. `path` is only used in messages.

    Raises SetupError. No message quotes a value, because that might be an API key in the wrong place.
    """
    try:
        table: dict[str, Any] = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    if table.get("version") != VERSION:
        raise SetupError(
            f"{path} does not begin with `version = {VERSION}`. Add that, or use the release that wrote it."
        )
    try:
        file = KeyFile.model_validate(table)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = " ".join(str(step + 1 if isinstance(step, int) else step)[:24] for step in first["loc"])
        reason = (
            first["msg"]
            .removeprefix("Value error, ")
            .replace("Extra inputs are not permitted", "It is unknown")
        )
        raise SetupError(f"In {path}, `{place}` is not valid. {reason}. See docs/deployment.md.") from None
    numbers: dict[str, int] = {}
    for number, key in enumerate(file.keys, 1):
        if (earlier := numbers.setdefault(key.sha256, number)) != number:
            raise SetupError(f"In {path}, keys {earlier} and {number} have the same sha256. Keep one.")
    return file
