"""Tasks of lm-eval, which runs as a program of its own: it pins libraries that Daybreak does not."""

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

from daybreak_cli.endpoint import SILENCE_SECONDS, Endpoint, Json
from daybreak_cli.tools.eval.run import Result, below
from daybreak_core.errors import SetupError

ACCURACIES = ("acc", "acc_norm", "exact_match")


@dataclass(frozen=True)
class Harness:
    program: str
    tasks: str
    is_chat: bool
    tokenizer: str | None
    api_key: str | None
    arguments: Sequence[str]  # Passed on as they are.


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    filter: str
    value: float
    standard_error: float | None


def find_program(given: str | None) -> str:
    """Beside this interpreter too, for an environment that is not activated."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if program := shutil.which(os.path.expanduser(given or "lm_eval"), path=folders):
        return program
    raise SetupError(
        f"There is no program {given or 'lm_eval'}. Run `pip install 'lm-eval[api]' transformers`, here or "
        "in an environment of its own whose bin/lm_eval you give as --program."
    )


async def run_tasks(
    server: Endpoint, harness: Harness, context: int | None, at_once: int, least: float | None
) -> Result:
    kind, route = ("local-chat-completions", "chat/") if harness.is_chat else ("local-completions", "")
    model: Json = {"model": server.model, "base_url": f"{server.root}/v1/{route}completions"}
    model |= {"num_concurrent": at_once, "timeout": SILENCE_SECONDS} | (
        {"max_length": context} if context else {}
    )
    if not harness.is_chat:
        model |= {"tokenizer_backend": "huggingface", "tokenizer": harness.tokenizer or server.model}
    with tempfile.TemporaryDirectory(prefix="daybreak-eval-") as folder:
        command = [harness.program, "run", "--model", kind, "--model_args", json.dumps(model)]
        command += [f"--tasks={harness.tasks}", *["--apply_chat_template"] * harness.is_chat]
        command += [*harness.arguments, "--output_path", folder]
        # The key stays off the command line, and one that is meant for OpenAI stays away from this server.
        environment = os.environ | {"OPENAI_API_KEY": (harness.api_key or "none").strip()}
        status = await _run(command, environment)
        if status or not (scores := _read_scores(Path(folder))):
            raise SetupError(
                f"lm_eval gave no results (exit status {status}), and says why above. If the model's name is "
                "no tokenizer's, give --tokenizer."
            )
    judged = [score for score in scores if score.metric in ACCURACIES]
    shortfalls = [below(score.value, least, f"{score.metric} of {score.task}") for score in judged]
    shortfalls += [below(score.value, None, f"{score.metric} of {score.task}") for score in scores]  # NaN.
    if least and not judged:
        shortfalls = [f"--min-accuracy is given, but no task has any of {', '.join(ACCURACIES)}"]
    return Result(
        "tasks of lm-eval",
        ("Task", "Metric", "Filter", "Value", ">Standard error"),
        [tuple(vars(score).values()) for score in scores],
        {"scores": scores},
        next(filter(None, shortfalls), None),
    )


async def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    """What it prints goes to the standard error, which leaves the output to the results."""
    try:
        process = await asyncio.create_subprocess_exec(*command, env=environment, stdout=sys.__stderr__)
    except OSError as error:
        raise SetupError(f"Cannot run {command[0]}: {error.strerror}. Correct --program.") from error
    try:
        return await process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()


def _read_scores(folder: Path) -> list[Score]:
    """A figure's key is METRIC,FILTER."""
    scores, path = [], next(folder.rglob("results*.json"), None)
    results = json.loads(path.read_bytes())["results"] if path else {}
    for task, figures in results.items():
        for key, value in figures.items():
            metric, _, filter = key.partition(",")
            if filter and not metric.endswith("_stderr") and isinstance(value, int | float):
                error = figures.get(f"{metric}_stderr,{filter}")
                scores.append(
                    Score(task, metric, filter, float(value), error if isinstance(error, float) else None)
                )
    return scores
