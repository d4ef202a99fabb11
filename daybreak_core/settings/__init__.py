"""Declares the settings of `daybreak serve`, which every service receives as one `Settings` object.

- `groups` declares one field for each flag, grouped by layer, and combines the groups into `Settings`.
- `fields` has `flag()`, which attaches a description and the roles that use it to a field.
- `value_types` has the pydantic types that parse and bound the values.

The command line, the `DAYBREAK_*` variables, the config file's keys, the tables in docs/configuration.md and
the Helm chart's schema are all derived from those fields. To add a flag, add a field to its group and run
`make settings`.
"""

from daybreak_core.settings.groups import (
    CPU_BATCH_LIMITS,
    DEFAULT_MODEL,
    DEFAULT_REVISION,
    Settings,
    default_cache_dir,
)
from daybreak_core.settings.value_types import (
    BackendName,
    InstructionSet,
    LogFormat,
    Quantization,
    Role,
    Route,
    Speculation,
)

__all__ = [
    "CPU_BATCH_LIMITS",
    "DEFAULT_MODEL",
    "DEFAULT_REVISION",
    "BackendName",
    "InstructionSet",
    "LogFormat",
    "Quantization",
    "Role",
    "Route",
    "Settings",
    "Speculation",
    "default_cache_dir",
]
