"""Holds one module for each `daybreak` command, which declares its options, calls a tool and prints a report.

The logic lives in `daybreak_cli.tools`, or for `serve` in `daybreak_cli.launcher`. Every command module is
imported at start-up, so each imports a slow tool inside its function, which keeps `daybreak --help` quick.
`shared_options` declares the options that several commands have.
"""
