"""Holds the benchmarks. Run each from the repository's root as `python -m benchmarks.GROUP.NAME`.

The groups are `serving`, `host`, `kv_cache`, `quality`, `reliability` and `kernels`. Each module's docstring
gives its method and its command. `servers` holds the timing helpers that they share. The benchmarks need the
development dependencies (`make install-dev`).
"""

import daybreak_cli  # noqa: F401 (as in a command, the package sets up the thread pools before torch loads)
