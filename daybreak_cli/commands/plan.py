"""Declares `daybreak plan`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field

from daybreak_cli.commands.shared_options import JsonOption
from daybreak_cli.launcher.configuration import RawValue, validated
from daybreak_cli.launcher.flags import Flag
from daybreak_cli.options import ModelArgument, serve_option, settings_of
from daybreak_cli.output import print_json
from daybreak_cli.tools.plan.traffic import Target
from daybreak_core.errors import SetupError
from daybreak_core.settings.value_types import Count, Size
from daybreak_core.telemetry.logs import configure_logging

INPUT_LEN, OUTPUT_LEN, MAX_IMAGE_SIDE = 512, 128, 8192
Amount = Annotated[float, Field(ge=1e-6, le=1e6, allow_inf_nan=False)]
# The type that validates each numeric option.
OPTION_TYPES = {
    "request_rate": Amount,
    "input_len": Size,
    "output_len": Size,
    "prefix_len": Size,
    "cache_seconds": Amount,
    "images": Count,
    "ttft": Annotated[float, Field(ge=1e-3, le=1e9, allow_inf_nan=False)],
    "tpot": Amount,
    "max_devices": Size,
}
Text = str | None


def _option(panel: str, metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False, rich_help_panel=panel)


def plan(
    context: typer.Context,
    model: ModelArgument,
    hardware: Annotated[
        str,
        _option(
            "Hardware", "NAME", "ascend-a2, ascend-a3, h100, h200, a TOML file, or local (default): this CPU."
        ),
    ] = "local",
    remeasure: Annotated[
        bool, typer.Option("--remeasure", help="Measure this machine again.", rich_help_panel="Hardware")
    ] = False,
    request_rate: Annotated[Text, _option("Traffic", "N", "Requests per second.")] = None,
    input_len: Annotated[
        Text, _option("Traffic", "N", f"New tokens in a prompt. Default: {INPUT_LEN}.")
    ] = None,
    output_len: Annotated[Text, _option("Traffic", "N", f"Tokens in a reply. Default: {OUTPUT_LEN}.")] = None,
    prefix_len: Annotated[
        Text, _option("Traffic", "N", "Further prompt tokens, which store nodes have cached.")
    ] = None,
    cache_seconds: Annotated[
        Text, _option("Traffic", "N", "How long store nodes keep those tokens. Default: 600.")
    ] = None,
    images: Annotated[Text, _option("Traffic", "N", "Images in a request. Default: 0.")] = None,
    image_size: Annotated[
        Text, _option("Traffic", "WxH", "Each image's size in pixels. Default: 1024x1024.")
    ] = None,
    ttft: Annotated[Text, _option("Target", "MS", "The mean time to the first token.")] = None,
    tpot: Annotated[Text, _option("Target", "MS", "The mean time for each further token.")] = None,
    max_devices: Annotated[Text, _option("Target", "N", "The most devices in all.")] = None,
    helm_values: Annotated[
        Path | None, _option("Target", "FILE", "Write the cluster as Helm values.")
    ] = None,
    revision: Annotated[Text, serve_option("revision")] = None,
    quantization: Annotated[Text, serve_option("quantization")] = None,
    dtype: Annotated[Text, serve_option("dtype")] = None,
    kv_cache_dtype: Annotated[Text, serve_option("kv_cache_dtype")] = None,
    kv_cache_memory_bytes: Annotated[Text, serve_option("kv_cache_memory_bytes")] = None,
    max_model_len: Annotated[Text, serve_option("max_model_len")] = None,
    hf_overrides: Annotated[Text, serve_option("hf_overrides")] = None,
    threads: Annotated[Text, serve_option("threads")] = None,
    cache_dir: Annotated[Text, serve_option("cache_dir", "Where this machine's profile is kept.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Predict a model's memory use and speed, and size a cluster for a request rate or a latency target.

    No weights are read. The exit status is 1 if the target is out of reach.
    """
    configure_logging("plan")
    settings, given = settings_of(context), _parse_numbers(context.params)
    wants_cluster = helm_values or given.keys() & {"request_rate", "ttft", "tpot", "max_devices"}
    limits = [given.pop(name) / 1000 if name in given else None for name in ("ttft", "tpot")]
    target = Target(limits[0], limits[1], given.pop("max_devices", None))
    if "cache_seconds" in given and "prefix_len" not in given:
        raise SetupError("--cache-seconds is for the tokens of --prefix-len. Add that, or leave it out.")
    if image_size is not None:
        given["image_size"] = _parse_image_size(image_size)

    from daybreak_cli.tools.plan.run import run_plan

    result = run_plan(
        settings,
        hardware,
        (INPUT_LEN, OUTPUT_LEN),
        given,
        target if wants_cluster else None,
        remeasure=remeasure,
        helm_values=helm_values,
    )
    from daybreak_cli.tools.plan.report import print_plan

    (print_json if as_json else print_plan)(result)
    raise typer.Exit(1 if result.problems else 0)


def _parse_numbers(texts: dict[str, Any]) -> dict[str, Any]:
    """Validate the numeric options that were given, and return their values by name.

    `texts` holds all the command's options by name, with None for those that were left out.
    """
    flags = [Flag(name, kind, "N", "") for name, kind in OPTION_TYPES.items() if texts[name] is not None]
    return {flag.name: validated(flag, RawValue(texts[flag.name], flag.spelling)) for flag in flags}


def _parse_image_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", text)
    if not match or max(map(int, match.groups())) > MAX_IMAGE_SIDE:
        raise SetupError(
            f"--image-size is {text!r}. Give a width and a height up to {MAX_IMAGE_SIDE}, as in 800x600."
        )
    return int(match[1]), int(match[2])
