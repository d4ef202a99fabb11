"""Runs `daybreak serve` in a child process that exits when its parent does, even if the parent is killed."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator

import psutil

from daybreak_cli.launcher.process import STOP_SECONDS
from daybreak_cli.launcher.startup import start
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_core.settings.serialization import decode_settings, encode_settings
from daybreak_core.telemetry.logs import configure_logging

LOG_LINES = 3


@contextlib.contextmanager
def serving(settings: Settings) -> Iterator[None]:
    """Run `daybreak serve` with `settings` in a child process for the duration of the `with` block.

    The block is entered once the server is ready. All of the server's processes are stopped when it ends. If
    the server exits before it is ready, a SetupError quotes the end of its log.
    """
    command = sys.executable, "-P", "-m", __name__
    with (
        tempfile.TemporaryFile() as log,
        # A new session keeps Ctrl-C from reaching the child, so that this process stops it in order.
        subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as child,
    ):
        assert child.stdin and child.stdout
        try:
            child.stdin.write(encode_settings(settings))
            if not any(line.startswith(b"Daybreak is ready") for line in child.stdout):
                log.seek(0)
                last = log.read().decode(errors="replace").strip().splitlines()[-LOG_LINES:]
                raise SetupError(f"The mesh did not start. Its log ends: {' / '.join(last)}")
            yield
        finally:
            descendants = psutil.Process(child.pid).children(recursive=True)
            child.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(3 * STOP_SECONDS)
            child.kill()
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _main() -> None:
    """Serve with the settings read from standard input, until the parent closes that pipe."""

    def stop_with_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if line := sys.stdin.buffer.readline():
        threading.Thread(target=stop_with_parent, daemon=True).start()
        configure_logging("daybreak")
        try:
            start(decode_settings(line))
        except SetupError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    _main()
