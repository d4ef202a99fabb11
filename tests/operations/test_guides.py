"""Follows the README and the guides from top to bottom, in a copy of the repository."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from testkit.mesh.processes import environment, eventually
from tests.docs.commands import ADD_A_MODEL, ADD_AN_OPERATOR, README, RULES, Action, rule_for
from tests.docs.pages import ROOT, SHELLS, blocks, edited, shell_commands

pytestmark = pytest.mark.operations

LONG = [pytest.mark.long, pytest.mark.timeout(1800)]
PROGRAMS = {"daybreak": "-P -m daybreak_cli", "pytest": "-m pytest", "python": ""}
# An editable install's import hook would load the repository's modules instead of the clone's. Moved to the
# end, it supplies only what the clone lacks: the compiled extensions.
SITE_CUSTOMIZE = """
import sys
sys.meta_path.sort(key=lambda finder: type(finder).__module__.startswith("_editable"))
"""


class Reader:
    """Acts as a reader with a clone and an active environment, who applies a page's edits and commands.

    `default_model` replaces the server's default model. Commands that take minutes run only if `runs_long`.
    """

    def __init__(self, folder, default_model=None, runs_long=True):
        self.clone, self._bin, self._log = folder / "clone", folder / "bin", folder / "server.log"
        unwanted = shutil.ignore_patterns(".*", "build", "__pycache__", "node_modules")
        shutil.copytree(ROOT, self.clone, ignore=unwanted)
        self._bin.mkdir()
        (self._bin / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        for name, arguments in PROGRAMS.items():
            (self._bin / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
            (self._bin / name).chmod(0o755)
        self._variables = environment(
            PATH=f"{self._bin}{os.pathsep}{os.environ['PATH']}",
            PYTHONPATH=f"{self.clone}{os.pathsep}{self._bin}",
            NO_PROXY=f"127.0.0.1,{os.environ.get('NO_PROXY', '')}",
            DAYBREAK_CACHE_DIR=str(folder / "packed"),
            **{"DAYBREAK_MODEL": str(default_model)} if default_model else {},
        )
        self._substitutes, self._runs_long = {}, runs_long
        self._servers = contextlib.ExitStack()
        self.printed = {}  # The output of each command.

    def follow(self, page):
        with self._servers:
            for language, code in blocks(page):
                if files := edited(language, code, lambda path: (self.clone / path).read_text()):
                    for path, text in files.items():
                        (self.clone / path).write_text(text)
                elif language == "python":
                    self.printed[code] = self.run("python -", input=self._localized(code))
                elif language in SHELLS:
                    for command in shell_commands(code):
                        self._carry_out(command)

    def run(self, command, **options):
        line = ["bash", "-e", "-o", "pipefail", "-c", command]
        result = subprocess.run(
            line, cwd=self.clone, env=self._variables, capture_output=True, text=True, **options
        )
        assert result.returncode == 0, f"{command}\n{result.stdout[-8000:]}{result.stderr[-8000:]}"
        return result.stdout

    def _carry_out(self, command):
        match RULES[rule_for(command)]:
            case Action.RUN:
                self.printed[command] = self.run(self._localized(command))
            case Action.RUN_IF_LONG if self._runs_long:
                self.printed[command] = self.run(self._localized(command))
            case Action.ASSIGN:
                self._variables.update([command.split("=", 1)])
            case Action.SERVE:
                self.printed[command] = self._serve(command)
            case Action.COMPILE:
                self.run(f"python -m pip wheel -q --no-deps -w {self._bin} .")
                with zipfile.ZipFile(next(self._bin.glob("*.whl"))) as wheel:
                    wheel.extractall(self.clone, [name for name in wheel.namelist() if name.endswith(".so")])

    def _serve(self, command):
        if command == "make run":  # Run the script that the target runs after installing.
            [script] = re.findall(r"^run: install\n.* (scripts/\S+)", (ROOT / "Makefile").read_text(), re.M)
            command = f"python -P {script}"
        with self._log.open("w") as log:
            line = ["bash", "-c", f"exec {self._localized(command)} --port 0 --grpc-port 0"]
            server = subprocess.Popen(line, cwd=self.clone, env=self._variables, stdout=log, stderr=log)
        self._servers.enter_context(server)
        self._servers.callback(server.terminate)

        def addresses():
            assert server.poll() is None, self._log.read_text()
            return re.search(r"REST +http://(\S+)/v1\n +gRPC +(\S+)\n", self._log.read_text(errors="replace"))

        rest, grpc = eventually(addresses, 240).groups()
        self._substitutes |= {"127.0.0.1:8000": rest, "127.0.0.1:50051": grpc}
        self._variables["DAYBREAK_URL"] = f"http://{rest}"
        return self._log.read_text(errors="replace")

    def _localized(self, text):
        for written, own in self._substitutes.items():
            text = re.sub(rf"\b{re.escape(written)}\b", own, text)
        assert not re.search(r":(8000|50051)\b", text), "No server of this test has that port."
        return text


@pytest.mark.parametrize(
    "in_full", [pytest.param(False, id="quickly"), pytest.param(True, id="in_full", marks=LONG)]
)
def test_the_readme(tmp_path, checkpoint, in_full):
    reader = Reader(tmp_path, None if in_full else checkpoint("idefics3"), runs_long=in_full)
    reader.follow(README)
    assert (reader.clone / "daybreak-release.html").exists() == in_full
    assert "> Describe this picture" in reader.printed["make run"]
    assert "failed" not in reader.printed["make run"]
    assert len(reader.printed) > 1 and all(text.strip() for text in reader.printed.values())


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_add_a_model(tmp_path):
    reader = Reader(tmp_path)
    reader.follow(ADD_A_MODEL)
    tests, *_ = [text for command, text in reader.printed.items() if command.startswith("pytest")]
    assert "3 passed" in tests  # Both backends against transformers, and the same bits in any batch.
    assert "exaone4" in reader.printed["daybreak inspect tiny-exaone"]


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_add_an_operator(tmp_path):
    reader = Reader(tmp_path)
    reader.follow(ADD_AN_OPERATOR)
    [row] = re.findall(r"squared_relu .*", reader.printed["daybreak inspect tiny-arcee"])
    print(row)
    assert row.split()[1] == "fused" and "missing" not in row
