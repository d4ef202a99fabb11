"""Provides damaged weights, a steady load and the rollout command, for tests and the benchmark."""

import itertools
import json
import shutil
import subprocess
import threading
from collections import Counter

from safetensors.torch import load_file, save_file

from testkit.mesh.processes import COMMAND, environment

KEY, NAME = "secret", "model"
WORKERS = ("--served-model-name", NAME, "--prefill", 0, "--threads", 1, "--kv-cache-memory-bytes", "64M")


def damaged(folder, target, change):
    """Copy a checkpoint to `target`, with each tensor replaced by `change(name, values)`."""
    shutil.copytree(folder, target)
    tensors = load_file(target / "model.safetensors")
    save_file({name: change(name, values) for name, values in tensors.items()}, target / "model.safetensors")
    return target


def scrambled(part):
    """Return a `change` that shifts the rows of matrices whose names contain `part`, like a bad export."""
    return lambda name, values: values.roll(1, 0) if part in name and values.ndim == 2 else values


class Load:
    """Streams chats of three turns without a break, and records the revision that served each turn."""

    def __init__(self, mesh, clients=2):
        self._mesh, self._numbers, self._stop = mesh, itertools.count(), threading.Event()
        self._threads = [threading.Thread(target=self._run) for _ in range(clients)]
        self.chats, self.failures = [], []

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        assert not self.failures, self.failures

    @property
    def turns(self):
        """The number of turns that each revision has served."""
        return Counter(revision for chat in list(self.chats) for revision in chat)

    def _run(self):
        while not self._stop.wait(0.05):
            question = f"Tell me about the number {next(self._numbers)}."
            messages, revisions = [{"role": "user", "content": question}], []
            self.chats.append(revisions)
            try:
                for _ in range(3):
                    text, revision = self._turn(messages)
                    messages += [
                        {"role": "assistant", "content": text},
                        {"role": "user", "content": "Go on."},
                    ]
                    revisions.append(revision)
            except Exception as error:
                self.failures.append(error)

    def _turn(self, messages):
        body = {"model": NAME, "messages": messages, "max_tokens": 8, "stream": True}
        response = self._mesh.http.post("/v1/chat/completions", json=body).raise_for_status()
        chunks = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
        assert chunks[-1]["choices"][0]["finish_reason"], chunks[-1]
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        return text, chunks[-1]["system_fingerprint"]


def arguments(mesh, revision, *options):
    """Return the arguments of a `daybreak rollout` command for this mesh."""
    return ("rollout", revision, "--url", mesh.url, "--api-key", KEY, *options)


def roll_out(mesh, revision, *options):
    """Run `daybreak rollout` to its end, and return its exit status and its JSON report."""
    line = map(str, (*COMMAND, *arguments(mesh, revision, "--json", *options)))
    result = subprocess.run([*line], env=environment(), capture_output=True, text=True, timeout=600)
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)
