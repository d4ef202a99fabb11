"""Reads a model's JSON files with type checks, and raises errors that name the offending key."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from daybreak_core.errors import SetupError

T = TypeVar("T", int, float, bool, str, list[Any])
MAX_LAYERS = 4096  # Layers are described one by one, so a mistyped huge count would never finish.


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a model's file, or raise a SetupError that says how to repair the file."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Fetch the model again.") from error
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}). Mend it or fetch the model again.") from error
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object. Mend it or fetch the model again.")
    return value


def merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`, merging nested objects recursively."""
    result = dict(base)
    for key, value in overrides.items():
        both_objects = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_objects else value
    return result


def dotted_keys(values: Mapping[str, Any]) -> Iterator[str]:
    """Yield every key of a nested object, with nested keys written as "outer.inner"."""
    for key, value in values.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in dotted_keys(value))


class Config:
    """Gives typed access to one JSON object of config.json, and records which keys were looked up.

    A null value counts as absent. The exception is a boolean whose default is true: transformers would read
    null as false, so it is rejected.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = "", asked: set[str] | None = None) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.null_keys = values.keys() - self.values.keys()
        self._prefix = prefix
        # The dotted names of all keys that were looked up. Nested sections share this set.
        self.asked = set() if asked is None else asked

    def __contains__(self, key: str) -> bool:
        self.asked.add(self._prefix + key)
        return key in self.values

    def was_read(self, key: str) -> bool:
        """Return whether the key has been looked up or passed to `ignore`, even if the key is absent."""
        return self._prefix + key in self.asked

    def ignore(self, *keys: str) -> None:
        """Mark keys that do not affect this model type as read, so that `check_common_keys` skips them."""
        self.asked.update(self._prefix + key for key in keys)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return the key's value, or `default` if the key is absent. A `default` of None makes it required.

        Raises a SetupError if a required key is absent, or if the value is not of type `kind`. An integer is
        accepted as a float. A null counts as absent, but is rejected if `default` is True.
        """
        if default is True:
            self.refuse_null(key)
        value = self.values[key] if key in self else default
        if value is None:
            raise SetupError(f"config.json lacks `{self._prefix}{key}`. Set it with --hf-overrides.")
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise self.refuse(key, f"it must be of type {kind.__name__}")
        return value

    def refuse_null(self, key: str) -> None:
        """Raise a SetupError if the key is explicitly null.

        Use this for keys whose null value transformers does not replace with the default.
        """
        if key in self.null_keys:
            raise self.refuse(key, "programs differ in how they read null. Give it a value")

    def either(self, *keys: str) -> str:
        """Return the first of `keys` that the config contains, or `keys[0]` if it contains none of them."""
        return next((key for key in keys if key in self), keys[0])

    def synonym(self, *keys: str) -> str:
        """Return the first of `keys` that the config contains, or `keys[0]` if it contains none of them.

        The keys are alternative names of one setting. Raises a SetupError if two of them have different
        values, because another program might read the other key and so run a different model.
        """
        first = self.either(*keys)
        for key in keys:
            if key in self and self.values[key] != self.values[first]:
                raise self.refuse(key, f"`{first}` means the same and is {json.dumps(self.values[first])}")
        return first

    def size(self, key: str, default: int | None = None, *, minimum: int = 1, multiple_of: int = 1) -> int:
        """Return an integer value, which must be at least `minimum` and a multiple of `multiple_of`.

        A `default` of None makes the key required. A key whose name ends in "layers" may be at most
        MAX_LAYERS. Raises a SetupError if the value breaks one of these rules.
        """
        value = self.get(key, int, default)
        if value < minimum:
            raise self.refuse(key, f"it must be at least {minimum}")
        if value > MAX_LAYERS and key.endswith("layers"):
            raise self.refuse(key, f"it must be at most {MAX_LAYERS}")
        if value % multiple_of:
            raise self.refuse(key, f"Daybreak implements only a multiple of {multiple_of}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        """Return a float value, which must be above zero. A `default` of None makes the key required."""
        value = self.get(key, float, default)
        if not value > 0:
            raise self.refuse(key, "it must be above 0")
        return value

    def members(self, key: str, allowed: Sequence[int]) -> set[int]:
        """Return the key's value, a list of layer numbers, as a set. Each number must be in `allowed`."""
        values = self.get(key, list)
        if stray := [value for value in values if value not in allowed]:
            raise self.refuse(key, f"{json.dumps(stray[0])} is no layer that it can name")
        return set(values)

    def per_layer(self, key: str, layers: int, *implemented: str) -> list[str]:
        """Return the key's list of one string per layer, each of which must be among `implemented`."""
        values = self.get(key, list)
        if len(values) != layers:
            raise self.refuse(key, f"there are {layers} layers")
        if any(value not in implemented for value in values):
            raise self.refuse(key, f"Daybreak implements {_listed(implemented)}")
        return values

    def section(self, key: str) -> "Config":
        """Return the nested object under the key. It is empty if the key is absent."""
        value = self.values[key] if key in self else {}
        if not isinstance(value, dict):
            raise self.refuse(key, "it must be an object")
        return Config(value, f"{self._prefix}{key}.", self.asked)

    def sections(self, key: str) -> list["Config"]:
        """Return the list of nested objects under the key. It is empty if the key is absent."""
        values = self.get(key, list, [])
        if not all(isinstance(value, dict) for value in values):
            raise self.refuse(key, "it must be a list of objects")
        return [Config(value, f"{self._prefix}{key}.{n}.", self.asked) for n, value in enumerate(values)]

    def expect(self, key: str, *implemented: object) -> None:
        """Raise a SetupError if the key is set to anything but one of the supported values, `implemented`.

        An absent or null key passes, except that null is rejected if True is the only supported value. With
        no values given, the key must be absent or null.
        """
        if len(implemented) == 1 and implemented[0] is True:
            self.refuse_null(key)
        if key in self and self.values[key] not in implemented:
            raise self.refuse(key, f"Daybreak implements {_listed(implemented)}")

    def refuse(self, key: str, reason: str) -> SetupError:
        """Return a SetupError for the caller to raise, which quotes the key, its value and `reason`."""
        shown = json.dumps(self.values.get(key))
        return SetupError(f"config.json has `{self._prefix}{key}` = {shown}, but {reason}.")


def _listed(values: Collection[object]) -> str:
    return "only " + " or ".join(json.dumps(value) for value in values) if values else "only null"
