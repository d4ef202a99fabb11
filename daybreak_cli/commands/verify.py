"""Declares `daybreak verify`."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from daybreak_cli.commands.shared_options import ApiKeyOption, JsonOption
from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.launcher.flags import FLAGS, GROUPS
from daybreak_cli.options import serve_option
from daybreak_cli.output import check_writable
from daybreak_core.errors import SetupError

DEFAULT_REPORT = Path("daybreak-release.html")
# The only options that may be combined with --url.
URL_OPTIONS = ("model", "url", "api_key", "golden", "report", "as_json")


def verify(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")
    ] = None,
    golden: Annotated[
        Path | None, Option(metavar="FILE", help="The reference's values. Default: ask transformers.")
    ] = None,
    save_golden: Annotated[
        Path | None, Option(metavar="FILE", help="Keep the reference's values and the weights' digests.")
    ] = None,
    tokens: Annotated[int | None, Option(min=32, help="The length of the sample. Default: 128.")] = None,
    max_perplexity: Annotated[
        float | None, Option(help="The highest perplexity allowed on a plain English passage. Default: 50.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Also give the time of each module.")] = False,
    release: Annotated[
        bool, Option("--release", help="Go on to several ranks, the split mesh, load and fault injection.")
    ] = False,
    url: Annotated[str | None, Option(help="Check this live mesh instead. It needs an admin key.")] = None,
    api_key: ApiKeyOption = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help=f"Write an HTML report. With --release: {DEFAULT_REPORT}.")
    ] = None,
    as_json: JsonOption = False,
    revision: Annotated[str | None, serve_option("revision")] = None,
    quantization: Annotated[str | None, serve_option("quantization")] = None,
    dtype: Annotated[str | None, serve_option("dtype")] = None,
    kv_cache_dtype: Annotated[str | None, serve_option("kv_cache_dtype")] = None,
    hf_overrides: Annotated[str | None, serve_option("hf_overrides")] = None,
    device: Annotated[str | None, serve_option("device")] = None,
    threads: Annotated[str | None, serve_option("threads")] = None,
    instruction_set: Annotated[str | None, serve_option("instruction_set")] = None,
    backend: Annotated[str | None, serve_option("backend")] = None,
    cache_dir: Annotated[str | None, serve_option("cache_dir")] = None,
    max_model_len: Annotated[str | None, serve_option("max_model_len")] = None,
    tensor_parallel_size: Annotated[str | None, serve_option("tensor_parallel_size")] = None,
    pipeline_parallel_size: Annotated[str | None, serve_option("pipeline_parallel_size")] = None,
    data_parallel_size: Annotated[str | None, serve_option("data_parallel_size")] = None,
    enable_expert_parallel: Annotated[
        bool | None, Option("--enable-expert-parallel", help=FLAGS["enable_expert_parallel"].help)
    ] = None,
    decode_context_parallel_size: Annotated[str | None, serve_option("decode_context_parallel_size")] = None,
    config: Annotated[str | None, Option(metavar="FILE", help="The TOML file of `serve`.")] = None,
) -> None:
    """Check a model's weights, and compare its operators, layers and logits with a reference implementation.

    --max-model-len and the parallel sizes are for --release.

    The exit status is 1 if a check fails, and 3 if a required check could not be made.
    """
    given = {
        name: value for name, value in context.params.items() if value is not None and value is not False
    }
    _reject_conflicting_options(given)
    if max_perplexity is not None and not max_perplexity >= 1:
        raise SetupError(f"--max-perplexity is {max_perplexity}. Give a number from 1 up.")
    report = report or (DEFAULT_REPORT if release else None)
    check_writable("--report", report)
    if report and (report.suffix.lower() != ".html" or report in (golden, save_golden)):
        raise SetupError(f"--report is {report}, which it would replace. Give a .html file of its own.")
    check_writable("--save-golden", save_golden)
    from daybreak_cli.tools.verify.run import run_verify

    if url is not None:
        from daybreak_cli.tools.verify.mesh.remote import verify_url

        check = partial(verify_url, url=url, api_key=api_key, model=model, path=golden)
        raise typer.Exit(run_verify(check, url, report, as_json=as_json))

    flags = {name: value for name, value in given.items() if name in FLAGS and name != "api_key"}
    settings = resolve(flags, config, os.environ)
    if model is None and settings.model == type(settings).model:
        raise SetupError("Give MODEL, or the --url of a live mesh.")
    from daybreak_cli.tools.verify.local import verify_model
    from daybreak_cli.tools.verify.model.checks import VerifyOptions

    options = VerifyOptions(golden, save_golden, tokens, max_perplexity, profile, release)
    raise typer.Exit(
        run_verify(lambda each: verify_model(each, settings, options), "", report, as_json=as_json)
    )


def _reject_conflicting_options(given: dict[str, object]) -> None:
    """Raise a SetupError for an option that would be ignored, such as --tokens together with --golden.

    `given` maps the name of each option that the user set to its value.
    """

    def refuse(names: list[str], reason: str) -> None:
        if names := [name for name in names if name in given]:
            raise SetupError(f"--{names[0].replace('_', '-')} {reason}.")

    if "url" in given:
        refuse([name for name in given if name not in URL_OPTIONS], "does not apply to --url. Leave one out")
    elif given.get("api_key") != os.environ.get("DAYBREAK_API_KEY"):
        refuse(["api_key"], "is for a live mesh. Add --url, or leave it out")
    if "golden" in given:
        refuse(["save_golden", "tokens"], "is for a new reference, and --golden gives one. Leave one out")
    if "release" not in given:
        served = ["max_model_len", *(flag.name for flag in GROUPS["Parallelism"])]
        refuse(served, "is for the release checks. Add --release, or leave it out")
