"""Internal: the `daybreak` command."""
