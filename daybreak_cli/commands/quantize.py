"""Declares `daybreak quantize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from daybreak_cli.launcher.configuration import RawValue, validated
from daybreak_cli.launcher.flags import Flag
from daybreak_cli.options import ModelArgument, serve_option, settings_of
from daybreak_core.errors import SetupError
from daybreak_core.settings.value_types import File, Size
from daybreak_core.telemetry.logs import configure_logging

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
        str | None,
        _option("N", "How many calibration tokens to use. Default: 16K, or more for many experts."),
    ] = None,
    max_size: Annotated[
        str | None,
        _option(
            "BYTES", "The most that the folder may take, such as 822m. Spare room keeps layers in 8 bits."
        ),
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
    """Quantize a model with calibration. After an interruption, the same command resumes."""
    if quantization not in SCHEMES:
        raise SetupError(f"--quantization is {quantization!r}, but it must be one of {', '.join(SCHEMES)}.")
    settings = settings_of(context)
    text = _parse_option("calibration", File, "FILE", calibration)
    tokens = _parse_option("calibration_tokens", Size, "N", calibration_tokens)
    if tokens and tokens not in TOKEN_RANGE:
        raise SetupError(f"--calibration-tokens must be from {TOKEN_RANGE[0]} to {TOKEN_RANGE[-1]}.")
    size, folder = (
        _parse_option("max_size", Size, "BYTES", max_size),
        _parse_option("out", Path, "DIR", out).resolve(),
    )

    from daybreak_cli.tools.quantize import print_report, run_quantize

    report = run_quantize(
        settings,
        folder,
        calibration=text,
        calibration_tokens=tokens,
        max_size=size,
        rotate=rotate,
        start_logging=lambda: configure_logging("quantize"),
    )
    print_report(folder, report)


def _parse_option(name: str, kind: Any, metavar: str, value: str | None) -> Any:
    """Validate an option's text as the type `kind`, and return its value, or None if it was not given."""
    flag = Flag(name, kind, metavar, "")
    return None if value is None else validated(flag, RawValue(value, flag.spelling))
