"""Declares `daybreak bench`."""

import math
import secrets
from pathlib import Path
from typing import Annotated

from typer import Option

from daybreak_cli.commands.shared_options import DEFAULT_URL, ApiKeyOption, UrlOption
from daybreak_cli.output import check_plot, check_writable
from daybreak_cli.tools.bench.workload import BenchWorkload, read_corpus
from daybreak_core.errors import SetupError

GOODPUT_KEYS = ("ttft", "tpot", "e2el")


def bench(
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    against: Annotated[
        str | None, Option(help="A second server, which gets the same requests in turns.")
    ] = None,
    against_api_key: Annotated[
        str | None, Option(envvar="DAYBREAK_AGAINST_API_KEY", help="The second server's API key.")
    ] = None,
    against_model: Annotated[str | None, Option(help="The second server's model.")] = None,
    num_prompts: Annotated[int, Option(min=1, help="Requests in a round.")] = 16,
    input_len: Annotated[int, Option(min=1, help="Words in a prompt, each about a token.")] = 128,
    prefix_len: Annotated[
        int, Option(min=0, help="Further words that all prompts of a round begin with.")
    ] = 0,
    output_len: Annotated[int, Option(min=1, help="Tokens in a reply.")] = 64,
    max_concurrency: Annotated[
        int | None, Option(min=1, help="The most requests in flight. Default: all.")
    ] = None,
    request_rate: Annotated[
        float | None, Option(help="Poisson arrivals per second. Default: all at once.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="The number of rounds, each with new prompts.")] = 1,
    text: Annotated[
        Path | None, Option(help="Take prompts from this text. Default: random common words.")
    ] = None,
    seed: Annotated[int | None, Option(help="Repeats the prompts, which a server may have cached.")] = None,
    chat: Annotated[bool, Option("--chat", help="Use /v1/chat/completions, not /v1/completions.")] = False,
    ignore_eos: Annotated[bool, Option(help="Ask for replies of the full length.")] = True,
    goodput: Annotated[
        list[str] | None, Option(metavar="KEY:MS", help="A limit on ttft, tpot or e2el. May be repeated.")
    ] = None,
    json_path: Annotated[Path | None, Option("--json", help="Write the figures to this file.")] = None,
    plot: Annotated[Path | None, Option(help="Plot the figures in this .png, .svg or .pdf file.")] = None,
) -> None:
    """Measure the latency and throughput of an OpenAI-compatible server, or compare two servers.

    Failed requests are left out of the figures, and make the exit status 1.
    """
    if request_rate is not None and not request_rate > 0:
        raise SetupError(f"--request-rate is {request_rate}. Give a number above 0.")
    if against_model and not against:
        raise SetupError("--against-model is for a second server. Add --against, or leave it out.")
    check_writable("--json", json_path)
    check_plot(plot)
    rate = None if request_rate == math.inf else request_rate
    workload = BenchWorkload(
        num_prompts, input_len, prefix_len, output_len, max_concurrency or num_prompts, rate, chat, ignore_eos
    )
    corpus, limits = read_corpus(text) if text else None, dict(map(_parse_goodput, goodput or []))

    from daybreak_cli.tools.bench.load import BenchClient
    from daybreak_cli.tools.bench.run import run_benchmark

    servers = [BenchClient(url, api_key, model, ("--url", "--api-key"))]
    if against:
        servers.append(
            BenchClient(against, against_api_key, against_model, ("--against", "--against-api-key"))
        )
    seed = secrets.randbits(32) if seed is None else seed
    run_benchmark(servers, workload, corpus, rounds, seed, limits, json_path, plot)


def _parse_goodput(text: str) -> tuple[str, float]:
    key, _, number = text.partition(":")
    if key not in GOODPUT_KEYS or not number.replace(".", "", 1).isdecimal():
        raise SetupError(
            f"--goodput is {text!r}. Give one of {', '.join(GOODPUT_KEYS)} and milliseconds, as in ttft:500."
        )
    return key, float(number)
