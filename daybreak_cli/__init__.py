"""Implements the `daybreak` command. This package is internal, and has no public Python API.

`main` registers the thin modules in `commands`. `launcher` does the work of `daybreak serve`, and `tools`
that of the larger commands. The other modules are helpers that several commands share.
"""

from daybreak_core.host.resources import configure_thread_pools

configure_thread_pools()  # Every command and service process starts here, before numpy or torch loads.
