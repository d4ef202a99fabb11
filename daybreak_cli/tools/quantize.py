"""Implements `daybreak quantize`, which writes a calibrated checkpoint in the compressed-tensors format.

The calibration itself is in `daybreak_engine.calibration`.
"""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings

if TYPE_CHECKING:
    from daybreak_engine.calibration.run import QuantizationReport


def run_quantize(
    settings: Settings,
    folder: Path,
    *,
    calibration: Path | None,
    calibration_tokens: int | None,
    max_size: int | None,
    rotate: bool | None,
    start_logging: Callable[[], None],
) -> "QuantizationReport":
    """Quantize the model into `folder`, which must be new or empty, and return the quality report.

    `start_logging` is called once the progress bars have taken over standard error, so that log lines are
    printed above them. The other keyword arguments are the command's options of the same names, and None
    selects a default: calibration text that the model writes itself, a token count that suits the model, a
    size budget derived from the scheme (not an unlimited one), and rotation for w8a8 only. Ctrl-C is raised
    as a SetupError.
    """
    assert settings.quantization and settings.quantization != "ascend"
    try:
        _check_out(folder, settings.cache_dir)
        model = open_model(settings)
        # This imports torch, which takes seconds, so it comes after the checks.
        from daybreak_engine.calibration.run import Recipe, quantize_model

        recipe = Recipe(settings.quantization, calibration, calibration_tokens, max_size, rotate)
        columns = *Progress.get_default_columns(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), speed_estimate_period=3600) as progress:
            start_logging()
            return quantize_model(settings, model, recipe, folder, progress)
    except OSError as error:
        raise SetupError(
            f"Cannot write {error.filename or folder}: {error.strerror or error}. "
            "Give --out and --cache-dir writable folders, each with room for the result."
        ) from error
    except KeyboardInterrupt:
        raise SetupError("Interrupted. The same command resumes after the last finished layer.") from None


def _check_out(folder: Path, cache_dir: Path) -> None:
    """Raise a SetupError unless the output `folder` is new or empty, and its parent is writable.

    `folder` must not be a mount point, and must not be or contain `cache_dir`. The parent of `folder` is
    created if it is missing.
    """
    if folder in (cache := cache_dir.resolve(), *cache.parents):
        raise SetupError(f"--cache-dir {cache_dir} lies in --out, which must stay empty. Move one of them.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder.is_mount()):
        raise SetupError(f"--out {folder} exists already. Choose a new folder, or remove that one.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(folder.parent, os.W_OK):
        raise SetupError(f"--out {folder} lies in a folder that this user cannot write. Choose another.")


def print_report(folder: Path, report: "QuantizationReport") -> None:
    """Print the checkpoint's size and quality, its worst layers, and the command that serves it."""
    megabytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
    eight_bits = report.eight_bit_matrices
    print(
        f"Size        {megabytes:,.1f} MB, {eight_bits} of {report.matrices} matrices in 8 bits\n"
        f"Tokens      {report.calibration_tokens:,} to calibrate, {report.scored_tokens:,} others scored\n"
        f"Perplexity  {report.perplexity:.3f}, from {report.float_perplexity:.3f} in float\n"
        f"Divergence  {report.divergence:.4f} nats from float; "
        f"RTN at load time gives {report.plain_divergence:.4f}"
    )
    if report.is_calibrated:
        print("Worst layers, by the relative error of their results:")
    else:
        print("Calibration did not help on this text, so the weights were quantized with plain RTN.")
    for name, error in report.worst_layers.items():
        print(f"  {error:6.1%}  {name}")
    print(f"Serve it with: daybreak serve {shlex.quote(str(folder))}")
