"""Internal: the `daybreak` command."""

from daybreak_core.host.resources import configure_thread_pools

configure_thread_pools()  # Every command and service process starts here, before numpy or torch loads.
