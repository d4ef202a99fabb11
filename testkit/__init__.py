"""What tests, benchmarks and scripts share: random checkpoints, and harnesses that run real services.

It is not part of the wheel.
"""

import daybreak_cli  # noqa: F401 (as in a command, the package sets up the thread pools before torch loads)
