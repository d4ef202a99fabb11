"""Runs the repository's examples, and third-party tools in their own virtual environments under build/."""

import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

from scripts.install import make_environment, prefer_cpu_torch

ROOT = Path(__file__).parents[2]
REQUIREMENTS = {
    "agents": ("pydantic-ai-slim[openai,anthropic]>=2.82,<3", "schemathesis>=4.32,<5"),
    "evals": ("guidellm>=0.8,<0.9", "lm-eval[api]>=0.4.13,<0.5"),
}
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}


def run(*command, **options):
    """Run a command, check that it succeeds, and return its standard output.

    PYTHONPATH is removed, because this repository's packages have common names that could shadow the tool's.
    """
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"NO_PROXY": f"127.0.0.1,{os.environ.get('NO_PROXY', '')}", **options.pop("env", {})}
    result = subprocess.run([*map(str, command)], env=variables, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-8000:]
    return result.stdout


@cache
def programs_of(name):
    """Install the named set of `REQUIREMENTS` in its own environment, and return the `bin` folder."""
    python = make_environment(ROOT / "build" / "outside" / name)
    if name == "evals":
        prefer_cpu_torch(python)
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", *REQUIREMENTS[name])
    return python.parent


def write_tasks(folder):
    """Write two lm-eval tasks, and return their comma-separated names.

    One task uses prompt logprobs, and the other generates text.
    """
    cities = list(CAPITALS.values())
    rows = [{"country": country, "city": city} for country, city in CAPITALS.items()]
    (folder / "capitals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": cities,
            "metric_list": [{"metric": "acc"}],
        },
        "write": {
            "output_type": "generate_until",
            "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 4},
            "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
        },
    }
    for name, task in tasks.items():
        task |= {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "capitals.jsonl")}},
            "test_split": "test",
            "doc_to_text": "The capital of Spain is Madrid. The capital of {{country}} is",
            "doc_to_target": "{{city}}",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return ",".join(tasks)


def run_example(name, *arguments):
    """Run a script from examples/ in this process, and return what it printed."""
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return out.getvalue()
