"""Runs lm-eval's tasks in a separate process, because lm-eval pins libraries that Daybreak does not."""

import asyncio
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from daybreak_cli.http import READ_TIMEOUT_SECONDS, HttpClient, Json
from daybreak_cli.tools.eval.run import EvalResult, accuracy_shortfall
from daybreak_core.errors import SetupError

ACCURACIES = ("acc", "acc_norm", "exact_match")


@dataclass(frozen=True)
class HarnessConfig:
    """Holds the path of the `lm_eval` program and the settings to run it with."""

    program: str
    tasks: str
    is_chat: bool
    tokenizer: str | None
    api_key: str | None
    arguments: Sequence[str]  # Passed to lm_eval unchanged.


@dataclass(frozen=True)
class TaskScore:
    """Holds one metric of one task, as lm-eval reports it."""

    task: str
    metric: str
    filter: str
    value: float
    standard_error: float | None


def find_program(given: str | None) -> str:
    """Return the path of the program `given`, which defaults to `lm_eval`.

    The program is looked for in the folder of this Python interpreter and on PATH.
    """
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if program := shutil.which(os.path.expanduser(given or "lm_eval"), path=folders):
        return program
    raise SetupError(
        f"There is no program {given or 'lm_eval'}. Run `pip install 'lm-eval[api]' transformers`, here or "
        "in an environment of its own whose bin/lm_eval you give as --program."
    )


async def run_tasks(
    client: HttpClient,
    harness: HarnessConfig,
    max_model_len: int | None,
    max_concurrency: int,
    min_accuracy: float | None,
) -> EvalResult:
    """Run lm-eval against the server, and check each accuracy that it reports against `min_accuracy`.

    The metrics in `ACCURACIES` count as accuracies, and None sets no limit. The result also fails if any
    score is not finite, or if there is a limit but no accuracy. Raises SetupError if lm-eval fails or gives
    no score.
    """
    kind, route = ("local-chat-completions", "chat/") if harness.is_chat else ("local-completions", "")
    model: Json = {"model": client.model, "base_url": f"{client.base_url}/v1/{route}completions"}
    model |= {"num_concurrent": max_concurrency, "timeout": READ_TIMEOUT_SECONDS} | (
        {"max_length": max_model_len} if max_model_len else {}
    )
    if not harness.is_chat:
        model |= {"tokenizer_backend": "huggingface", "tokenizer": harness.tokenizer or client.model}
    with tempfile.TemporaryDirectory(prefix="daybreak-eval-") as folder:
        command = [harness.program, "run", "--model", kind, "--model_args", json.dumps(model)]
        command += [f"--tasks={harness.tasks}", *["--apply_chat_template"] * harness.is_chat]
        command += [*harness.arguments, "--output_path", folder]
        # The key stays off the command line. The variable is always set, so no real OpenAI key is sent.
        environment = os.environ | {"OPENAI_API_KEY": (harness.api_key or "none").strip()}
        status = await _run(command, environment)
        if status or not (scores := _read_scores(Path(folder))):
            raise SetupError(
                f"lm_eval gave no results (exit status {status}), and says why above. If the model's name is "
                "no tokenizer's, give --tokenizer."
            )
    judged = [score for score in scores if score.metric in ACCURACIES]
    shortfalls = [
        accuracy_shortfall(score.value, min_accuracy, f"{score.metric} of {score.task}") for score in judged
    ]
    # A score of any metric fails if it is not finite.
    shortfalls += [
        accuracy_shortfall(score.value, None, f"{score.metric} of {score.task}") for score in scores
    ]
    if min_accuracy and not judged:
        shortfalls = [f"--min-accuracy is given, but no task has any of {', '.join(ACCURACIES)}"]
    return EvalResult(
        "tasks of lm-eval",
        ("Task", "Metric", "Filter", "Value", ">Standard error"),
        [tuple(vars(score).values()) for score in scores],
        {"scores": scores},
        next(filter(None, shortfalls), None),
    )


async def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    """Run `command` and return its exit status.

    The program's output goes to standard error, so that standard output holds only Daybreak's report.
    """
    try:
        process = await asyncio.create_subprocess_exec(*command, env=environment, stdout=sys.__stderr__)
    except OSError as error:
        raise SetupError(f"Cannot run {command[0]}: {error.strerror}. Correct --program.") from error
    try:
        return await process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()


def _read_scores(folder: Path) -> list[TaskScore]:
    """Read the scores from lm-eval's results file in `folder`, whose keys have the form METRIC,FILTER."""
    scores, path = [], next(folder.rglob("results*.json"), None)
    results = json.loads(path.read_bytes())["results"] if path else {}
    for task, figures in results.items():
        for key, value in figures.items():
            metric, _, filter = key.partition(",")
            if filter and not metric.endswith("_stderr") and isinstance(value, int | float):
                error = figures.get(f"{metric}_stderr,{filter}")
                scores.append(
                    TaskScore(task, metric, filter, float(value), error if isinstance(error, float) else None)
                )
    return scores
