import daybreak_cli  # noqa: F401 (as in a command, the package sets up the thread pools before torch loads)
