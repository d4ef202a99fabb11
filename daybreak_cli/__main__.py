"""Runs the `daybreak` command for `python -m daybreak_cli`."""

from daybreak_cli.main import main

if __name__ == "__main__":
    main()
