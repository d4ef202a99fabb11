"""Runs the `daybreak` command as a user does, and talks to what it starts."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

COMMAND = (sys.executable, "-P", "-m", "daybreak_cli")
FREE_PORTS = ("--port", 0, "--grpc-port", 0)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def environment(**extra):
    """Return this process's environment without Daybreak's variables, and with `extra`.

    DAYBREAK_ASYNC_SCHEDULING is kept, so that any test of a mesh can be run with steps scheduled ahead.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("DAYBREAK_") or name == "DAYBREAK_ASYNC_SCHEDULING"
    } | extra


def daybreak(*arguments, command=COMMAND, **options):
    """Run a `daybreak` command that exits by itself, and return the completed process."""
    line = [*map(str, (*command, *arguments))]
    return subprocess.run(line, env=environment(), capture_output=True, text=True, timeout=120, **options)


def eventually(check, seconds=30):
    """Call `check` until it returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"Still {value!r} after {seconds} s."
        time.sleep(0.05)
    return value


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return [process for process in processes if is_alive(process)]


class Server:
    """Runs one `daybreak serve`, in a working folder of its own that is also its TMPDIR."""

    def __init__(self, *arguments, command=COMMAND, echo=True, **variables):
        self._echo = echo
        self._root = tempfile.TemporaryDirectory(prefix="daybreak-test-")
        self._log = Path(self._root.name) / "log"
        self.folder = Path(self._root.name) / "work"
        self.folder.mkdir()
        # Some package names are common words, and a user's own files must not shadow them.
        (self.folder / "gateway.py").write_text("raise SystemExit('The working folder is on the path.')")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*map(str, (*command, "serve", *arguments))],
                env=environment(TMPDIR=str(self.folder), **variables),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            if self._echo:
                print(self.output)  # Pytest shows it beside a failure.
            self._root.cleanup()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, pattern, seconds=280):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"The server ended:\n{self.output}"
            return match

        return eventually(found, seconds)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


class Mesh(Server):
    """Runs a whole mesh on free ports. Entering the context waits until the mesh is ready."""

    def __init__(self, *arguments, api_key=None, **options):
        variables = {"DAYBREAK_API_KEY": api_key} if api_key else {}
        # Every mesh has --port 0, so with a shared state folder each would inherit earlier promotions.
        self._state = tempfile.TemporaryDirectory(prefix="daybreak-state-")
        if "--redis" not in arguments:
            variables["XDG_STATE_HOME"] = self._state.name
        super().__init__(*arguments, *FREE_PORTS, **variables | options)
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}

    def __enter__(self):
        try:
            self.url, self.grpc_address = self.wait_for(r"REST +(\S+)/v1\n +gRPC +(\S+)\n").groups()
        except BaseException:
            super().__exit__()
            raise
        self.http = httpx.Client(base_url=self.url, headers=self._headers, timeout=280, trust_env=False)
        return self

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()
        self._state.cleanup()

    def services(self, role=None):
        services = self.http.get("/admin/status").raise_for_status().json()["services"]
        return [service for service in services if role in (None, service["role"])]

    def total(self, counter, role=None):
        """Return the sum of a status counter over all services, or over those of one role."""
        return sum(service.get(counter, 0) for service in self.services(role))

    def wait_until_idle(self):
        eventually(lambda: not any(map(self.total, ("running", "waiting", "kv_blocks_held"))), seconds=10)

    def complete(self, prompt, **fields):
        body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True} | fields
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()
