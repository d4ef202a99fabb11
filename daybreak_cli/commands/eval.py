"""Declares `daybreak eval` and its four subcommands."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from daybreak_cli.commands.shared_options import DEFAULT_URL, ApiKeyOption, JsonOption, UrlOption
from daybreak_cli.output import check_plot
from daybreak_core.errors import SetupError
from daybreak_core.text import read_text

evaluations = typer.Typer(
    no_args_is_help=True,
    help="Measure the quality of an OpenAI-compatible server. Exits with 1 on a missed limit or no result.",
)


def _check_fraction(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 1:
        raise typer.BadParameter("it must be from 0 to 1.")
    return value


ModelOption = Annotated[str | None, Option(help="Default: the first that the server lists.")]
ConcurrencyOption = Annotated[int, Option(min=1, help="The most requests in flight.")]
AccuracyOption = Annotated[
    float | None, Option(callback=_check_fraction, help="Fail below this share, from 0 to 1.")
]
ReplyOption = Annotated[
    int, Option(min=1, help="The most tokens in a reply. Raise it for a reasoning model.")
]
SeedOption = Annotated[int, Option(min=0, help="Another seed gives other questions.")]


@evaluations.command()
def perplexity(
    file: Annotated[Path, Argument(metavar="FILE", help="Plain text.")],
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    model: ModelOption = None,
    window: Annotated[int, Option(min=8, help="Tokens in a window, whose second half is scored.")] = 512,
    windows: Annotated[int, Option(min=1, help="The most windows, from the text's start.")] = 32,
    max_perplexity: Annotated[float | None, Option(min=1, help="Fail above this.")] = None,
    max_concurrency: ConcurrencyOption = 4,
    as_json: JsonOption = False,
) -> None:
    """Measure perplexity on a text file."""
    text = re.sub("\r\n?", "\n", read_text(file, "the text"))  # Line endings must not change tokens.
    from daybreak_cli.http import HttpClient
    from daybreak_cli.tools.eval.perplexity import measure_perplexity
    from daybreak_cli.tools.eval.run import evaluate

    client, sizes = HttpClient(url, api_key, model), (window, windows, max_concurrency)
    raise typer.Exit(
        evaluate(client, lambda _: measure_perplexity(client, text, *sizes, max_perplexity), as_json)
    )


@evaluations.command()
def retrieval(
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    model: ModelOption = None,
    lengths: Annotated[
        str | None, Option(metavar="LIST", help="In tokens. Default: 512 to 8192, as far as they fit.")
    ] = None,
    depths: Annotated[str, Option(metavar="LIST", help="In percent of the text.")] = "0,25,50,75,100",
    samples: Annotated[int, Option(min=1, help="Prompts for each length and depth.")] = 2,
    chat: Annotated[bool, Option(help="Ask in a chat, or as a text to complete.")] = True,
    max_tokens: ReplyOption = 32,
    seed: SeedOption = 0,
    plot: Annotated[Path | None, Option(help="Draw the heat map in this .png, .svg or .pdf file.")] = None,
    min_accuracy: AccuracyOption = None,
    max_concurrency: ConcurrencyOption = 4,
    as_json: JsonOption = False,
) -> None:
    """Measure long-context retrieval (needle in a haystack), by text length and by the needle's depth."""
    sizes = [] if lengths is None else _parse_numbers("--lengths", lengths, range(1, 2**24 + 1))
    percents = _parse_numbers("--depths", depths, range(101))
    check_plot(plot)
    from daybreak_cli.http import HttpClient
    from daybreak_cli.tools.eval.retrieval import RetrievalConfig, measure_retrieval
    from daybreak_cli.tools.eval.run import evaluate

    client, config = (
        HttpClient(url, api_key, model),
        RetrievalConfig(sizes, percents, samples, seed, chat, max_tokens),
    )
    rest = max_concurrency, min_accuracy, plot
    raise typer.Exit(
        evaluate(
            client, lambda card: measure_retrieval(client, config, card.get("max_model_len"), *rest), as_json
        )
    )


@evaluations.command()
def images(
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    model: ModelOption = None,
    pictures: Annotated[int, Option(min=1, help="The number of images. Each gets three questions.")] = 12,
    max_tokens: ReplyOption = 32,
    seed: SeedOption = 0,
    min_accuracy: AccuracyOption = None,
    max_concurrency: ConcurrencyOption = 4,
    as_json: JsonOption = False,
) -> None:
    """Measure a vision model's accuracy at naming the colour, shape and digit in generated images."""
    from daybreak_cli.http import HttpClient
    from daybreak_cli.tools.eval.images import measure_images
    from daybreak_cli.tools.eval.run import evaluate

    client, seeds = HttpClient(url, api_key, model), range(seed * pictures, (seed + 1) * pictures)
    raise typer.Exit(
        evaluate(
            client,
            lambda _: measure_images(client, seeds, max_tokens, max_concurrency, min_accuracy),
            as_json,
        )
    )


@evaluations.command()
def tasks(
    names: Annotated[str, Argument(metavar="TASKS", help="Such as gsm8k,arc_easy.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGUMENTS]", help="For lm_eval, such as --limit 100.")
    ] = None,
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    model: ModelOption = None,
    chat: Annotated[bool, Option("--chat", help="Ask in chats. Only for tasks that generate.")] = False,
    tokenizer: Annotated[
        str | None, Option(help="A Hugging Face name or a folder. Default: the model's name.")
    ] = None,
    program: Annotated[str | None, Option(metavar="FILE", help="Default: lm_eval, from PATH.")] = None,
    min_accuracy: AccuracyOption = None,
    max_concurrency: ConcurrencyOption = 4,
    as_json: JsonOption = False,
) -> None:
    """Run lm-eval tasks against the server. lm-eval must be installed."""
    if chat and tokenizer:
        raise SetupError("--tokenizer has no use with --chat, where the server tokenizes. Leave one out.")
    if any(each.startswith(("--output", "-o")) for each in arguments or ()):
        raise SetupError("lm_eval's --output_path is taken for reading its results. Use --json.")
    from daybreak_cli.http import HttpClient, resolve_api_key
    from daybreak_cli.tools.eval.run import evaluate
    from daybreak_cli.tools.eval.tasks import HarnessConfig, find_program, run_tasks

    harness = HarnessConfig(
        find_program(program), names, chat, tokenizer, resolve_api_key(url, api_key), arguments or ()
    )
    client, rest = HttpClient(url, api_key, model), (max_concurrency, min_accuracy)
    raise typer.Exit(
        evaluate(client, lambda card: run_tasks(client, harness, card.get("max_model_len"), *rest), as_json)
    )


def _parse_numbers(flag: str, text: str, allowed: range) -> list[int]:
    """Parse whole numbers separated by commas or spaces, and return them sorted and without duplicates.

    An empty list, or a number outside `allowed`, raises a SetupError that names the option `flag`.
    """
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 10 and int(word) in allowed for word in words):
        raise SetupError(
            f"{flag} is {text!r}. Give whole numbers from {allowed[0]} to {allowed[-1]}, with commas between."
        )
    return sorted(set(map(int, words)))
