"""`daybreak quantize`: a calibrated checkpoint in the compressed-tensors format."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from daybreak_cli.launcher.configuration import Given, validated
from daybreak_cli.launcher.flags import File, Flag, Size
from daybreak_cli.options import ModelArgument, serve_option, settings_of
from daybreak_core.errors import SetupError
from daybreak_core.telemetry.logs import configure_logging

if TYPE_CHECKING:
    from daybreak_engine.calibration.run import Report

SCHEMES = ("w8a8", "w4a16", "w4a8")
TOKEN_RANGE = range(256, (1 << 22) + 1)


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def quantize(
    context: typer.Context,
    model: ModelArgument,
    quantization: Annotated[str, _option("SCHEME", f"{', '.join(SCHEMES)}.")],
    out: Annotated[str, _option("DIR", "The folder to make.")],
    calibration: Annotated[
        str | None, _option("FILE", "Plain text, or chats as JSONL. Default: the model writes its own.")
    ] = None,
    calibration_tokens: Annotated[
        str | None, _option("N", "How much of it to use. Default: 16K, or more for many experts.")
    ] = None,
    max_size: Annotated[
        str | None,
        _option("BYTES", "The most that the folder may take, such as 822m. Room goes to 8-bit layers."),
    ] = None,
    rotate: Annotated[
        bool | None,
        typer.Option(
            "--rotate/--no-rotate",
            help="Rotate 8-bit matrices: less error, but transformers refuses the result. Default: for w8a8.",
            show_default=False,
        ),
    ] = None,
    revision: Annotated[str | None, serve_option("revision")] = None,
    threads: Annotated[
        str | None, serve_option("threads", "Default: one per core, within the CPU quota.")
    ] = None,
    cache_dir: Annotated[
        str | None, serve_option("cache_dir", "Where progress is kept. Default: ~/.cache/daybreak.")
    ] = None,
) -> None:
    """Quantize a model with calibration. After an interruption, the same command goes on."""
    if quantization not in SCHEMES:
        raise SetupError(f"--quantization is {quantization!r}, but it must be one of {', '.join(SCHEMES)}.")
    settings = settings_of(context)
    text = _checked("calibration", File, "FILE", calibration)
    tokens = _checked("calibration_tokens", Size, "N", calibration_tokens)
    if tokens and tokens not in TOKEN_RANGE:
        raise SetupError(f"--calibration-tokens must be from {TOKEN_RANGE[0]} to {TOKEN_RANGE[-1]}.")
    size, folder = _checked("max_size", Size, "BYTES", max_size), _checked("out", Path, "DIR", out).resolve()

    # Slow to import, and of no use to the other commands.
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    from daybreak_core.architectures.registry import open_model

    try:
        _check_out(folder, settings.cache_dir)
        described = open_model(settings)
        from daybreak_engine.calibration.run import Recipe, quantize_model

        columns = *Progress.get_default_columns(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), speed_estimate_period=3600) as progress:
            configure_logging("quantize")
            assert settings.quantization and settings.quantization != "ascend"
            recipe = Recipe(settings.quantization, text, tokens, size, rotate)
            report = quantize_model(settings, described, recipe, folder, progress)
    except OSError as error:
        raise SetupError(
            f"Cannot write {error.filename or folder}: {error.strerror or error}. "
            "Give --out and --cache-dir writable folders, each with room for the result."
        ) from error
    except KeyboardInterrupt:
        raise SetupError("Interrupted. The same command goes on from the last finished layer.") from None
    _print_report(folder, report)


def _checked(name: str, kind: Any, metavar: str, value: str | None) -> Any:
    flag = Flag(name, kind, metavar, "")
    return None if value is None else validated(flag, Given(value, flag.spelling))


def _check_out(folder: Path, cache_dir: Path) -> None:
    if folder in (cache := cache_dir.resolve(), *cache.parents):
        raise SetupError(f"--cache-dir {cache_dir} lies in --out, which must stay empty. Move one of them.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder.is_mount()):
        raise SetupError(f"--out {folder} exists already. Choose a new folder, or remove that one.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(folder.parent, os.W_OK):
        raise SetupError(f"--out {folder} lies in a folder that this user cannot write. Choose another.")


def _print_report(folder: Path, report: "Report") -> None:
    megabytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
    eight_bits = report.eight_bit_matrices
    print(
        f"Size        {megabytes:,.1f} MB, {eight_bits} of {report.matrices} matrices in 8 bits\n"
        f"Tokens      {report.calibration_tokens:,} to calibrate, {report.scored_tokens:,} others scored\n"
        f"Perplexity  {report.perplexity:.3f}, from {report.float_perplexity:.3f} in float\n"
        f"Divergence  {report.divergence:.4f} nats from float; "
        f"rounding at load gives {report.plain_divergence:.4f}"
    )
    if report.is_calibrated:
        print("Worst layers, by the relative error of their results:")
    else:
        print("Calibration did not help on this text, so the weights were rounded without it.")
    for name, error in report.worst_layers.items():
        print(f"  {error:6.1%}  {name}")
    print(f"Serve it with: daybreak serve {shlex.quote(str(folder))}")
